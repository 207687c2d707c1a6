// Causal convolution of channel-last signals, for filters of up to 12 taps, and packed sequences of them.
//
// Algorithm: a thread takes V channels and walks down a span of time with the filter's window in registers,
//   eight loads at a time, while the next eight come to L2. Backward gives all gradients in that one walk:
//   grad_x trails by the window's width.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x. Each span reads its
//   neighbours' last and first taps - 1 steps again, and leaves its share of the parameters' gradients.
// Limits: unit stride over channels, and vectors of V channels aligned.
#include "ops/conv/strip.cuh"

namespace ng {

// The last kTaps values of something, the newest first. Unrolled, a push moves no register.
template <class Value, int kTaps>
struct Recent {
  Value values[kTaps] = {};

  __device__ const Value& operator[](int age) const { return values[age]; }
  __device__ void push(const Value& value) {
#pragma unroll
    for (int age = kTaps - 1; age > 0; --age) values[age] = values[age - 1];
    values[0] = value;
  }
};

template <class T, int kTaps, int V, bool kPacked>
struct Walk {
  using R = Real<T>;
  using Vector = Values<R, V>;

  const ConvParams& p;
  int64_t part;
  int64_t batch;
  uint32_t channel;
  int64_t begin;
  int64_t end;
  Vector taps[kTaps];
  Vector bias;
  Recent<Vector, kTaps> x;
  Recent<uint32_t, kTaps> sequences;

  // False for the grid's spare threads.
  __device__ bool start() {
    const int64_t thread = int64_t{blockIdx.x} * kColumnThreads + threadIdx.x;
    const uint32_t vectors = p.extent.channels.value / V;
    part = thread / vectors;
    channel = static_cast<uint32_t>(thread - part * vectors) * V;
    batch = p.extent.spans.quotient(part);
    if (batch >= p.extent.batch) return false;
    begin = (part - batch * p.extent.spans.value) * p.extent.span;
    end = min(begin + p.extent.span, p.extent.length);
#pragma unroll
    for (int age = kTaps - 1; age > 0; --age) {
      x.push(begin > 0 ? widen<Vector>(load<T, V>(p.x.now.at<T>(batch, channel, begin - age), 0))
                       : state(age));
      sequences.push(begin > 0 ? sequence_at(begin - age) : 0);
    }
#pragma unroll
    for (int v = 0; v < V; ++v) {
      bias[v] = p.bias.at<R>(channel + v);
#pragma unroll
      for (int j = 0; j < kTaps; ++j) taps[j][v] = p.weight.at<R>(channel + v, j);
    }
    return true;
  }

  __device__ Vector state(int age) const {
    Vector samples{};
    if (p.x.before.data == nullptr) return samples;
#pragma unroll
    for (int v = 0; v < V; ++v)
      samples[v] = load_real<T>(p.x.before.at<T>(batch, channel + v, kTaps - 1 - age), 0);
    return samples;
  }

  __device__ uint32_t sequence_at(int64_t time) const {
    return kPacked && time < p.extent.length ? p.sequences[batch * p.sequences_stride + time] : 0;
  }

  // The group of steps from `time` on, of which `count` are read and the others are zero.
  __device__ void fetch(const SignalRef& signal, int64_t time, int count, Packed<T, V>* group) const {
    const T* source = signal.at<T>(batch, channel, time);
#pragma unroll
    for (int i = 0; i < kColumnGroup; ++i, source += signal.time_stride) {
      group[i] = i < count ? load<T, V>(source, 0) : Packed<T, V>{};
    }
  }

  // Brings the group after that of `time` to L2. The lanes of a warp take the pieces of its steps.
  __device__ void prefetch(const SignalRef& signal, int64_t time) const {
    const int64_t step = time + kColumnGroup + lane() % kColumnGroup;
    if (step < end) prefetch_to_l2(signal.at<T>(batch, channel, step));
  }

  __device__ bool is_padding() const { return kPacked && sequences[0] == 0; }
  // Whether the tokens of these ages are of one sequence.
  __device__ bool joined(int age, int other) const {
    return !kPacked || sought(sequences[age]) == sequences[other];
  }

  __device__ Vector convolve(Finish finish) const {
    Vector sum = bias;
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (joined(0, j)) sum[v] += taps[j][v] * x[j][v];
      }
    }
#pragma unroll
    for (int v = 0; v < V; ++v) sum[v] = finished(finish, sum[v]);
    return sum;
  }
};

__device__ inline int steps_before(int64_t end, int64_t time) {
  return static_cast<int>(min(end - time, int64_t{kColumnGroup}));
}

template <class T, int kTaps, int V, bool kPacked, Finish kFinish>
__global__ void __launch_bounds__(kColumnThreads) column_conv(const __grid_constant__ ConvParams p) {
  using Vector = Values<Real<T>, V>;
  Walk<T, kTaps, V, kPacked> walk{p};
  if (!walk.start()) return;
  T* y = p.y.now.at<T>(walk.batch, walk.channel, walk.begin);
  for (int64_t time = walk.begin; time < walk.end; time += kColumnGroup) {
    const int count = steps_before(walk.end, time);
    Packed<T, V> x[kColumnGroup];
    walk.fetch(p.x.now, time, count, x);
    walk.prefetch(p.x.now, time);
    uint32_t sequences[kColumnGroup];
#pragma unroll
    for (int i = 0; i < kColumnGroup; ++i) sequences[i] = walk.sequence_at(time + i);
#pragma unroll
    for (int i = 0; i < kColumnGroup; ++i, y += p.y.now.time_stride) {
      walk.x.push(widen<Vector>(x[i]));
      walk.sequences.push(sequences[i]);
      const Packed<T, V> result = narrow<T>(walk.convolve(kFinish));
      if (i < count) store(y, 0, walk.is_padding() ? Packed<T, V>{} : result);
    }
  }
}

template <class T, int kTaps, int V, bool kPacked, Finish kFinish>
__global__ void __launch_bounds__(kColumnThreads) column_conv_backward(const __grid_constant__ ConvParams p) {
  using Vector = Values<Real<T>, V>;
  constexpr int kLag = kTaps - 1;
  Walk<T, kTaps, V, kPacked> walk{p};
  if (!walk.start()) return;
  Recent<Vector, kTaps> grad_sums;
  Vector grad_taps[kTaps] = {};
  Vector grad_bias{};
  T* grad_x = p.grad_x.now.at<T>(walk.batch, walk.channel, walk.begin - kLag);

  for (int64_t time = walk.begin; time < walk.end + kLag; time += kColumnGroup) {
    const int count = steps_before(min(walk.end + kLag, p.extent.length), time);
    Packed<T, V> x[kColumnGroup];
    Packed<T, V> grad_y[kColumnGroup];
    walk.fetch(p.x.now, time, count, x);
    walk.fetch(p.y.now, time, count, grad_y);
    walk.prefetch(p.x.now, time);
    walk.prefetch(p.y.now, time);
    uint32_t sequences[kColumnGroup];
#pragma unroll
    for (int i = 0; i < kColumnGroup; ++i) sequences[i] = walk.sequence_at(time + i);
    const int own = steps_before(walk.end, time);
    // The steps whose trailing grad_x lies before the span, and those whose does not lie after it.
    const int early = static_cast<int>(max(walk.begin + kLag - time, int64_t{0}));
    const int due = p.grad_x.now.data == nullptr ? 0 : steps_before(walk.end + kLag, time);
    const bool to_state = walk.begin == 0 && p.grad_x.before.data != nullptr;

#pragma unroll
    for (int i = 0; i < kColumnGroup; ++i, grad_x += p.grad_x.now.time_stride) {
      walk.x.push(widen<Vector>(x[i]));
      walk.sequences.push(sequences[i]);
      Vector grad_sum = widen<Vector>(grad_y[i]);
      if constexpr (kFinish == Finish::kSilu) grad_sum = grad_sum * walk.convolve(Finish::kSiluSlope);
      grad_sums.push(grad_sum);

      Vector trailing{};
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (i < own && !walk.is_padding()) grad_bias[v] += grad_sum[v];
#pragma unroll
        for (int j = 0; j < kTaps; ++j) {
          if (i < own && walk.joined(0, j)) grad_taps[j][v] += grad_sum[v] * walk.x[j][v];
          if (walk.joined(kLag, kLag - j)) trailing[v] += walk.taps[j][v] * grad_sums[kLag - j][v];
        }
      }
      if (i >= min(early, kLag) && i < due) store(grad_x, 0, narrow<T>(trailing));
      if (i < kLag && i < early && to_state) {
#pragma unroll
        for (int v = 0; v < V; ++v) {
          store_real<T>(p.grad_x.before.at<T>(walk.batch, walk.channel + v, time + i), 0, trailing[v]);
        }
      }
    }
  }
#pragma unroll
  for (int v = 0; v < V; ++v) {
    p.grad_bias.put(walk.part, walk.channel + v, 0, grad_bias[v]);
#pragma unroll
    for (int j = 0; j < kTaps; ++j) p.grad_weight.put(walk.part, walk.channel + v, j, grad_taps[j][v]);
  }
}

}  // namespace ng

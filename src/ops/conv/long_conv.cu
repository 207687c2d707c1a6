// Causal convolution along rows, for filters of any width, and for packed sequences.
//
// Algorithm: a warp copies a tile and its halo to shared memory, and applies the filter kTaps taps at a time
//   through Toeplitz or Sliding. Backward pairs x with later gradients, so one halo serves both of its
//   products.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x. Halos come from L2.
// Limits: unit stride in time, or for a team of warps over channels. Backward gives grad_x only if kTaps
//   covers the filter, and knows no activation.
#include "ops/conv/sliding.cuh"
#include "ops/conv/strips.cuh"
#include "ops/conv/toeplitz.cuh"

namespace ng {

template <bool kPacked, class T, int kBefore, int kAfter>
__device__ auto& shared_sequences() {
  if constexpr (kPacked) {
    __shared__ Sequences<T, kBefore, kAfter> sequences;
    return sequences;
  } else {
    static none nothing;
    return nothing;
  }
}

template <class Packing>
__device__ void fetch_sequences(Packing& sequences, const ConvParams& p, uint32_t batch, int64_t start,
                                int64_t reached) {
  if constexpr (kPresent<Packing>) {
    sequences.own.fetch(p.sequences + batch * p.sequences_stride, p.extent.length, start);
    sequences.reached.fetch(p.sequences + batch * p.sequences_stride, p.extent.length, reached);
  }
}

// SiLU's slopes are stored times this, so that small ones keep their digits.
template <class T>
inline constexpr Real<T> kSlopeFactor = Scale<T>::kLimit;

// What a 1 in the span's row of grad_y stands for.
template <class T>
__device__ Real<T> gradient_unit(const ConvParams& p, const Span& span) {
  if (!Scale<T>::kNeeded || p.peaks == nullptr) return 1;
  return Scale<T>(p.peaks[span.batch * p.extent.channels.value + span.channel]).unit() / kSlopeFactor<T>;
}

// The blocks that a multiprocessor is to hold, or 0 to leave that to the compiler.
template <class Team, int kTaps>
constexpr int resident_blocks(bool backward) {
  return Team::kAlone ? 0 : !backward && kTaps <= 64 ? 32 / Team::kWarps : 1;
}

// With kFuture, this is the transposed convolution, which takes grad_y to grad_x.
template <template <class, int, bool> class Method, class T, int kTaps, bool kPacked, class Team,
          bool kFuture, Finish kFinish>
__global__ void __launch_bounds__(Team::kThreads, resident_blocks<Team, kTaps>(false))
    long_conv(const __grid_constant__ ConvParams p) {
  using Filter = Method<T, kTaps, kFuture>;
  constexpr int kBefore = kFuture ? 0 : kTaps;
  struct Memory {
    Strips<Team, T, Strip<T, kBefore, kTaps - kBefore>> x;
    typename Filter::Shared filters[Team::kWarps];
  };
  static_assert(Team::kAlone ||
                sizeof(Memory) == long_conv_team_bytes(Team::kWarps, Team::kWidth, kTaps, false));
  Memory& memory = Team::template shared<Memory>();
  auto& x = memory.x.mine();
  auto& sequences = shared_sequences<kPacked, T, kBefore, kTaps - kBefore>();

  const Span span = Span::in<Team>(p.extent);
  const Row<T> x_row{kFuture ? p.y : p.x, p.extent, span.batch, span.channel};
  const Row<T> y_row{kFuture ? p.grad_x : p.y, p.extent, span.batch, span.channel};
  memory.x.prefetch(x_row, span.begin);
  Filter filter(memory.filters[Team::warp()]);
  const bool whole = kTaps < kMostTapsAtOnce || p.weight.taps <= kTaps;
  const Real<T> bias = kFuture ? 0 : p.bias.at<Real<T>>(span.channel);
  const Real<T> unit = kFuture ? gradient_unit<T>(p, span) : 1;
  const int64_t oldest = p.x.before.data == nullptr ? 0 : -p.extent.history;

  for (int64_t start = span.begin; start < span.end; start += kTile<T>) {
    typename Filter::Sums sums{};
    const int64_t reach = min(p.weight.taps, kFuture ? p.extent.length - start : start + kTile<T> - oldest);
    for (int64_t tap = 0;;) {
      const int64_t reached = kFuture ? start + tap : start - tap;
      memory.x.fetch(x_row, reached);
      fetch_sequences(sequences, p, span.batch, start, reached);
      if (tap == 0 && start + kTile<T> < span.end) memory.x.prefetch(x_row, start + kTile<T>);
      if (!whole || start == span.begin) filter.load(p.weight, span.channel, tap);
      finish_team_fetches<Team>();
      x.add_state(x_row, reached);
      filter.template add<kFuture>(sums, x, sequences);
      __syncwarp();
      tap += kTaps;
      if (whole || tap >= reach) break;
      Team::sync();
    }
    filter.write(sums, x, sequences, [&](Real<T> sum) {
      const Real<T> result = finished(kFinish, sum * (filter.unit() * unit) + bias);
      return kFinish == Finish::kSiluSlope ? result * kSlopeFactor<T> : result;
    });
    memory.x.store(y_row, start);
    Team::sync();
  }
}

// Without kWhole, there is a block for each kTaps taps of each span.
template <template <class, int, bool> class Method, class T, int kTaps, bool kPacked, class Team, bool kWhole>
__global__ void __launch_bounds__(Team::kThreads, resident_blocks<Team, kTaps>(true))
    long_conv_backward(const __grid_constant__ ConvParams p) {
  using R = Real<T>;
  using Filter = Method<T, kTaps, true>;
  struct Memory {
    Strips<Team, T, Strip<T>> x;  // And then its gradient.
    Strips<Team, T, Strip<T, 0, kTaps>> grad_y;
    typename Filter::Shared filters[Team::kWarps];
  };
  static_assert(Team::kAlone ||
                sizeof(Memory) == long_conv_team_bytes(Team::kWarps, Team::kWidth, kTaps, true));
  Memory& memory = Team::template shared<Memory>();
  auto& x = memory.x.mine();
  auto& grad_y = memory.grad_y.mine();
  auto& sequences = shared_sequences<kPacked, T, 0, kTaps>();

  const uint32_t pieces = kWhole ? 1 : ceil_div(p.weight.taps, kTaps);
  const int64_t first_tap = int64_t{kTaps} * (blockIdx.x % pieces);
  const Span span = Span::in<Team>(p.extent, blockIdx.x / pieces);
  const Row<T> x_row{p.x, p.extent, span.batch, span.channel};
  const Row<T> grad_y_row{p.y, p.extent, span.batch, span.channel};
  const Row<T> grad_x_row{p.grad_x, p.extent, span.batch, span.channel};
  // This covers the time that the filter takes to load.
  memory.x.prefetch(x_row, span.begin);
  memory.grad_y.prefetch(grad_y_row, span.begin + first_tap);
  Filter filter(memory.filters[Team::warp()]);
  if constexpr (kWhole) filter.load(p.weight, span.channel, 0);
  typename Filter::Gradient gradient{};
  R grad_bias = 0;
  const R grad_x_unit = filter.unit() * gradient_unit<T>(p, span);

  for (int64_t start = span.begin; start < span.end && start + first_tap < p.extent.length;
       start += kTile<T>) {
    memory.x.fetch(x_row, start);
    memory.grad_y.fetch(grad_y_row, start + first_tap);
    fetch_sequences(sequences, p, span.batch, start, start + first_tap);
    if (!Team::kAlone && start + kTile<T> < span.end) {
      memory.x.prefetch(x_row, start + kTile<T>);
      memory.grad_y.prefetch(grad_y_row, start + first_tap + kTile<T>);
    }
    finish_team_fetches<Team>();
    x.add_state(x_row, start);
    filter.correlate(gradient, x, grad_y, sequences);
    if (p.grad_bias.data != nullptr) {
#pragma unroll
      for (int step = 0; step < kTile<T> / kStep; ++step) {
        const RunOf<R> run = grad_y.read(kRun * lane(), step);
        const RunOf<uint32_t> own = own_sequences(sequences, kRun * lane() + step * kStep);
#pragma unroll
        for (int i = 0; i < kRun; ++i) grad_bias += own[i] == sought(0) ? 0 : run[i];
      }
    }
    if constexpr (kWhole) {
      typename Filter::Sums sums{};
      filter.template add<true>(sums, grad_y, sequences);
      __syncwarp();
      filter.write(sums, x, sequences, [&](R sum) { return sum * grad_x_unit; });
      memory.x.store(grad_x_row, start);
    }
    Team::sync();
  }
  const R unit = gradient_unit<T>(p, span);
  Filter::flush(Filter::fold(gradient), [&](int tap, R sum) {
    p.grad_weight.put(span.part, span.channel, first_tap + tap, sum * unit);
  });
  p.grad_bias.put(span.part, span.channel, first_tap + lane(), warp_reduce<Sum>(grad_bias) * unit);
}

}  // namespace ng

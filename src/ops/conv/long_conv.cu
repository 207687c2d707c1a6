// Causal convolution along rows, for filters of any width, and for packed sequences.
//
// Algorithm: a warp copies a tile and its halo to shared memory, and applies the filter kTaps taps at a time
//   through Toeplitz or Sliding. Backward pairs x with later gradients, so one halo serves both of its
//   products.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x. Halos come from L2.
// Limits: unit stride in time. Backward gives grad_x only if kTaps covers the filter, and knows no
// activation.
#include "ops/conv/sliding.cuh"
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

// With kFuture, this is the transposed convolution, which takes grad_y to grad_x.
template <template <class, int, bool> class Method, class T, int kTaps, bool kPacked, bool kFuture,
          Finish kFinish>
__global__ void __launch_bounds__(kWarpSize) long_conv(const __grid_constant__ ConvParams p) {
  using Filter = Method<T, kTaps, kFuture>;
  constexpr int kBefore = kFuture ? 0 : kTaps;
  __shared__ Strip<T, kBefore, kTaps - kBefore> x;
  __shared__ typename Filter::Shared shared;
  auto& sequences = shared_sequences<kPacked, T, kBefore, kTaps - kBefore>();

  const Span span(p.extent);
  const Row<T> x_row{kFuture ? p.y : p.x, p.extent, span.batch, span.channel};
  const Row<T> y_row{kFuture ? p.grad_x : p.y, p.extent, span.batch, span.channel};
  x_row.prefetch(span.begin);
  Filter filter(shared);
  const bool whole = kTaps < kMostTapsAtOnce || p.weight.taps <= kTaps;
  const Real<T> bias = kFuture ? 0 : p.bias.at<Real<T>>(span.channel);
  const int64_t oldest = p.x.before.data == nullptr ? 0 : -p.extent.history;

  for (int64_t start = span.begin; start < span.end; start += kTile<T>) {
    typename Filter::Sums sums{};
    const int64_t reach = min(p.weight.taps, kFuture ? p.extent.length - start : start + kTile<T> - oldest);
    int64_t tap = 0;
    do {
      const int64_t reached = kFuture ? start + tap : start - tap;
      x.fetch(x_row, reached);
      fetch_sequences(sequences, p, span.batch, start, reached);
      if (tap == 0 && start + kTile<T> < span.end) x_row.prefetch(start + kTile<T>);
      if (!whole || start == span.begin) filter.load(p.weight, span.channel, tap);
      finish_fetches();
      x.add_state(x_row, reached);
      filter.template add<kFuture>(sums, x, sequences);
      __syncwarp();
      tap += kTaps;
    } while (!whole && tap < reach);
    filter.write(sums, x, sequences, [&](Real<T> sum) { return finished(kFinish, sum + bias); });
    x.store(y_row, start);
    __syncwarp();
  }
}

// Without kWhole, there is a block for each kTaps taps of each span.
template <template <class, int, bool> class Method, class T, int kTaps, bool kPacked, bool kWhole>
__global__ void __launch_bounds__(kWarpSize) long_conv_backward(const __grid_constant__ ConvParams p) {
  using R = Real<T>;
  using Filter = Method<T, kTaps, true>;
  __shared__ Strip<T> x;  // And then its gradient.
  __shared__ Strip<T, 0, kTaps> grad_y;
  __shared__ typename Filter::Shared shared;
  auto& sequences = shared_sequences<kPacked, T, 0, kTaps>();

  const uint32_t pieces = kWhole ? 1 : ceil_div(p.weight.taps, kTaps);
  const int64_t first_tap = int64_t{kTaps} * (blockIdx.x % pieces);
  const Span span(p.extent, blockIdx.x / pieces);
  const Row<T> x_row{p.x, p.extent, span.batch, span.channel};
  const Row<T> grad_y_row{p.y, p.extent, span.batch, span.channel};
  const Row<T> grad_x_row{p.grad_x, p.extent, span.batch, span.channel};
  // This covers the time that the filter takes to load.
  x_row.prefetch(span.begin);
  grad_y_row.prefetch(span.begin + first_tap);
  Filter filter(shared);
  if constexpr (kWhole) filter.load(p.weight, span.channel, 0);
  typename Filter::Gradient gradient{};
  R grad_bias = 0;

  for (int64_t start = span.begin; start < span.end && start + first_tap < p.extent.length;
       start += kTile<T>) {
    x.fetch(x_row, start);
    grad_y.fetch(grad_y_row, start + first_tap);
    fetch_sequences(sequences, p, span.batch, start, start + first_tap);
    finish_fetches();
    x.add_state(x_row, start);
    filter.correlate(gradient, x, grad_y, sequences);
    if (p.grad_bias.data != nullptr) {
#pragma unroll
      for (int step = 0; step < kTile<T> / kStep; ++step) {
        const Values<R> run = grad_y.read(kRun * lane(), step);
        const Values<uint32_t> own = own_sequences(sequences, kRun * lane() + step * kStep);
#pragma unroll
        for (int i = 0; i < kRun; ++i) grad_bias += own[i] == sought(0) ? 0 : run[i];
      }
    }
    if constexpr (kWhole) {
      typename Filter::Sums sums{};
      filter.template add<true>(sums, grad_y, sequences);
      __syncwarp();
      filter.write(sums, x, sequences, [](R sum) { return sum; });
      x.store(grad_x_row, start);
    }
    __syncwarp();
  }
  filter.flush(gradient,
               [&](int tap, R sum) { p.grad_weight.put(span.part, span.channel, first_tap + tap, sum); });
  p.grad_bias.put(span.part, span.channel, first_tap + lane(), warp_reduce<Sum>(grad_bias));
}

}  // namespace ng

// Causal convolution along rows, for filters of up to 12 taps.
//
// Algorithm: a warp copies a tile to shared memory, each lane slides the filter over its runs in registers,
//   and the tile goes back in whole vectors. Backward gives all gradients, and recomputes SiLU's input.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x.
// Limits: unit stride in time.
#include "ops/conv/short_filter.cuh"

namespace ng {

template <class T, int kTaps, Finish kFinish>
__global__ void __launch_bounds__(kWarpSize) short_conv(const __grid_constant__ ConvParams p) {
  using Filter = ShortFilter<Real<T>, kTaps>;
  __shared__ RunStrip<T, Filter::kHalo> x;
  __shared__ RunStrip<T> y;

  const Span span(p.extent);
  const Row<T> x_row{p.x, p.extent, span.batch, span.channel};
  const Row<T> y_row{p.y, p.extent, span.batch, span.channel};
  x.fetch(x_row, span.begin);
  Filter filter;
  filter.load(p.weight, span.channel);
  const auto bias = p.bias.at<Real<T>>(span.channel);

  for (int64_t start = span.begin; start < span.end; start += kTile<T>) {
    const bool more = start + kTile<T> < span.end;
    if (more) x_row.prefetch(start + kTile<T>);
    finish_fetches();
    x.add_state(x_row, start);
#pragma unroll
    for (int step = 0; step < kTile<T> / kStep; ++step) {
      if (start + step * kStep >= span.end) break;
      auto run = filter.apply(x, kRun * lane(), step, bias);
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = finished(kFinish, run[i]);
      y.write(kRun * lane(), step, run);
    }
    __syncwarp();
    if (more) x.fetch(x_row, start + kTile<T>);
    y.store(y_row, start);
  }
}

template <class T, int kTaps, Finish kFinish>
__global__ void __launch_bounds__(kWarpSize) short_conv_backward(const __grid_constant__ ConvParams p) {
  using R = Real<T>;
  using Filter = ShortFilter<R, kTaps>;
  constexpr bool kSilu = kFinish == Finish::kSilu;
  __shared__ RunStrip<T, kSilu ? Filter::kHalo : 0> x;
  __shared__ RunStrip<T> grad;  // That of y, and then that of x.

  const Span span(p.extent);
  const int64_t horizon = span.horizon(p.extent, Filter::kHalo);
  const Row<T> x_row{p.x, p.extent, span.batch, span.channel, horizon};
  const Row<T> grad_y_row{p.y, p.extent, span.batch, span.channel, horizon};
  const Row<T> grad_x_row{p.grad_x, p.extent, span.batch, span.channel};
  Filter filter;
  filter.load(p.weight, span.channel);
  const R bias = p.bias.at<R>(span.channel);
  ShortFilterGradient<R, kTaps> gradient;
  R grad_bias = 0;

  for (int64_t start = last_tile<T>(horizon); start >= span.begin; start -= kTile<T>) {
    x.fetch(x_row, start);
    grad.fetch(grad_y_row, start);
    finish_fetches();
    x.add_state(x_row, start);
    const bool own = start < span.end;
#pragma unroll
    for (int step = kTile<T> / kStep - 1; step >= 0; --step) {
      if (start + step * kStep >= horizon) continue;
      RunOf<R> grad_sum = grad.read(kRun * lane(), step);
      if constexpr (kSilu) {
        const RunOf<R> sum = filter.apply(x, kRun * lane(), step, bias);
#pragma unroll
        for (int i = 0; i < kRun; ++i) grad_sum[i] *= finished(Finish::kSiluSlope, sum[i]);
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) grad_bias += grad_sum[i];
      grad.write(kRun * lane(), step, gradient.step_back(filter, x.read(kRun * lane(), step), grad_sum));
    }
    if (own) {
      grad.store(grad_x_row, start);
    } else {
      gradient.restart();
      grad_bias = 0;
    }
    __syncwarp();
  }
  gradient.flush(p.grad_weight, span.part, span.channel);
  p.grad_bias.put(span.part, span.channel, lane(), warp_reduce<Sum>(grad_bias));
}

}  // namespace ng

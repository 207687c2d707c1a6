// The short and medium Hyena mixers, each direction in one kernel.
//
// Algorithm: a warp copies a tile of one triple of rows to shared memory. Lanes project and gate their runs
//   in registers, and the mixer is applied through Toeplitz or Sliding. Backward recomputes all of that, and
//   so forward saves nothing. The skip is added to the mixer's first tap. In FP16, each tile of the mixer's
//   input and of its result's gradient has a scale.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x. Halos come from L2.
// Limits: unit stride in time; up to 32 projection taps and 256 mixer taps.
#include "ops/conv/short_filter.cuh"
#include "ops/conv/sliding.cuh"
#include "ops/conv/toeplitz.cuh"

namespace ng {

// The three projections of a channel, and their inputs.
template <class T, int kProjectionTaps, int kTaps, int kAfter>
class Triple {
 public:
  using Projection = ShortFilter<Real<T>, kProjectionTaps>;
  struct Shared {
    RunStrip<T, Projection::kHalo, kAfter> gate;
    RunStrip<T, Projection::kHalo + kTaps> key;
    RunStrip<T, Projection::kHalo + kTaps> value;
  };

  Projection projections[3];

  __device__ Triple(const B2bParams& p, const Span& span, int64_t horizon, Shared& x)
      : p_(p), span_(span), horizon_(horizon), x_(x) {}

  __device__ Row<T> row(const StatefulRef& signal, int i) const {
    return {signal, p_.extent, span_.batch, 3 * span_.channel + i, horizon_};
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < 3; ++i) projections[i].load(p_.projection, 3 * span_.channel + i);
  }

  __device__ void prefetch(int64_t start) const {
#pragma unroll
    for (int i = 0; i < 3; ++i) row(p_.x, i).prefetch(start);
  }

  __device__ void fetch(int64_t start) {
    x_.gate.fetch(row(p_.x, 0), start);
    x_.key.fetch(row(p_.x, 1), start);
    x_.value.fetch(row(p_.x, 2), start);
  }

  __device__ void add_state(int64_t start) {
    x_.gate.add_state(row(p_.x, 0), start);
    x_.key.add_state(row(p_.x, 1), start);
    x_.value.add_state(row(p_.x, 2), start);
  }

  __device__ auto gate(int index, int step) const { return projections[0].apply(x_.gate, index, step); }
  __device__ auto key(int index, int step) const { return projections[1].apply(x_.key, index, step); }
  __device__ auto value(int index, int step) const { return projections[2].apply(x_.value, index, step); }

  // The samples from `start` on that matter. Steps past them are left out.
  __device__ int live(int64_t start) const {
    return static_cast<int>(min(horizon_ - start, int64_t{kTile<T> + kAfter}));
  }

  // The mixer's input, for the tile and the taps before it.
  __device__ void multiply(Strip<T, kTaps>& u, Scale<T>& scale, int live) const {
    const int index = kRun * lane() - kTaps;
    scale.fit([&](auto scaled) {
#pragma unroll(kProjectionTaps <= 4 ? 5 : 1)
      for (int step = 0; step * kStep < kTaps + kTile<T>; ++step) {
        if (index + step * kStep >= kTile<T>) break;
        u.write(
            index, step,
            step * kStep - kTaps < live ? scaled(key(index, step) * value(index, step)) : Values<Real<T>>{});
      }
    });
  }

 private:
  const B2bParams& p_;
  const Span& span_;
  int64_t horizon_;
  Shared& x_;
};

// Replaces a strip's tile by its convolution, and returns what a 1 in that stands for.
template <bool kFuture, class Mixer, class Signal, class T>
__device__ Real<T> mix(const Mixer& mixer, Signal& signal, const Scale<T>& scale) {
  none unpacked;
  typename Mixer::Sums sums{};
  mixer.template add<kFuture>(sums, signal, unpacked);
  __syncwarp();
  mixer.write(sums, signal, unpacked, [](Real<T> sum) { return sum / Scale<T>::kLimit; });
  return mixer.unit() * Scale<T>::kLimit * scale.unit();
}

template <template <class, int, bool> class Method, class T, int kProjectionTaps, int kTaps>
__global__ void __launch_bounds__(kWarpSize) b2b(const __grid_constant__ B2bParams p) {
  using Inputs = Triple<T, kProjectionTaps, kTaps, 0>;
  using Mixer = Method<T, kTaps, false>;
  __shared__ typename Inputs::Shared x;
  __shared__ Strip<T, kTaps> u;  // Then its convolution, and then the result.
  __shared__ typename Mixer::Shared shared;

  const Span span(p.extent);
  const Row<T> y_row{p.y, p.extent, span.batch, span.channel};
  Inputs inputs(p, span, p.extent.length, x);
  inputs.fetch(span.begin);
  inputs.load();
  Mixer mixer(shared);
  mixer.load(p.mixer, span.channel, 0, p.skip.at<Real<T>>(span.channel));
  Scale<T> u_scale;

  for (int64_t start = span.begin; start < span.end; start += kTile<T>) {
    const bool more = start + kTile<T> < span.end;
    if (more) inputs.prefetch(start + kTile<T>);
    finish_fetches();
    inputs.add_state(start);
    const int live = inputs.live(start);
    inputs.multiply(u, u_scale, live);
    __syncwarp();
    const Real<T> unit = mix<false>(mixer, u, u_scale);
    __syncwarp();
#pragma unroll(kProjectionTaps <= 4 ? 4 : 1)
    for (int step = 0; step < kTile<T> / kStep; ++step) {
      if (step * kStep >= live) break;
      u.write(kRun * lane(), step, inputs.gate(kRun * lane(), step) * (u.read(kRun * lane(), step) * unit));
    }
    __syncwarp();
    if (more) inputs.fetch(start + kTile<T>);
    u.store(y_row, start);
  }
}

template <template <class, int, bool> class Method, class T, int kProjectionTaps, int kTaps>
__global__ void __launch_bounds__(kWarpSize) b2b_backward(const __grid_constant__ B2bParams p) {
  using R = Real<T>;
  using Inputs = Triple<T, kProjectionTaps, kTaps, kTaps>;
  using Mixer = Method<T, kTaps, false>;
  // The last three end up holding the gradients of the first's three rows.
  __shared__ typename Inputs::Shared x;
  __shared__ RunStrip<T, 0, kTaps> grad_y;
  __shared__ Strip<T, kTaps> u;            // Then its convolution.
  __shared__ Strip<T, 0, kTaps> grad_mix;  // That convolution's gradient, and then that of u.
  __shared__ typename Mixer::Shared shared;

  const Span span(p.extent);
  const int64_t horizon = span.horizon(p.extent, Inputs::Projection::kHalo + kTaps);
  const Row<T> grad_y_row{p.y, p.extent, span.batch, span.channel, horizon};
  Inputs inputs(p, span, horizon, x);
  inputs.load();
  Mixer mixer(shared);
  mixer.load(p.mixer, span.channel, 0, p.skip.at<R>(span.channel));
  typename Mixer::Gradient grad_mixer{};
  ShortFilterGradient<R, kProjectionTaps> grad_projections[3];
  Scale<T> u_scale;
  Scale<T> grad_scale;
  const int index = kRun * lane();

  for (int64_t start = last_tile<T>(horizon); start >= span.begin; start -= kTile<T>) {
    inputs.fetch(start);
    grad_y.fetch(grad_y_row, start);
    finish_fetches();
    inputs.add_state(start);
    const int live = inputs.live(start);
    inputs.multiply(u, u_scale, live);
    grad_scale.fit([&](auto scaled) {
#pragma unroll(kProjectionTaps <= 4 ? 5 : 1)
      for (int step = 0; step * kStep < kTile<T> + kTaps; ++step) {
        if (index + step * kStep >= kTile<T> + kTaps) break;
        grad_mix.write(
            index, step,
            step * kStep < live ? scaled(inputs.gate(index, step) * grad_y.read(index, step)) : Values<R>{});
      }
    });
    __syncwarp();
    const bool own = start < span.end;
    if (none unpacked; own) {
      if constexpr (Scale<T>::kNeeded) {
        typename Mixer::Gradient share{};
        mixer.correlate(share, u, grad_mix, unpacked);
        grad_mixer.add(share, u_scale.unit() * grad_scale.unit());
      } else {
        mixer.correlate(grad_mixer, u, grad_mix, unpacked);
      }
    }
    const R mix_unit = mix<false>(mixer, u, u_scale);
    const R grad_u_unit = mix<true>(mixer, grad_mix, grad_scale);
    __syncwarp();

#pragma unroll(kProjectionTaps <= 4 ? 2 : 1)
    for (int step = kTile<T> / kStep - 1; step >= 0; --step) {
      if (step * kStep >= live) continue;
      const auto step_back = [&](int i, auto& input, const Values<R>& gradient) {
        return grad_projections[i].step_back(inputs.projections[i], input.read(index, step), gradient);
      };
      grad_y.write(index, step,
                   step_back(0, x.gate, grad_y.read(index, step) * (u.read(index, step) * mix_unit)));
      const Values<R> grad_u = grad_mix.read(index, step) * grad_u_unit;
      u.write(index, step, step_back(1, x.key, grad_u * inputs.value(index, step)));
      grad_mix.write(index, step, step_back(2, x.value, grad_u * inputs.key(index, step)));
    }
    if (own) {
      grad_y.store(inputs.row(p.grad_x, 0), start);
      u.store(inputs.row(p.grad_x, 1), start);
      grad_mix.store(inputs.row(p.grad_x, 2), start);
    } else {
#pragma unroll
      for (auto& gradient : grad_projections) gradient.restart();
    }
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) grad_projections[i].flush(p.grad_projection, span.part, 3 * span.channel + i);
  mixer.flush(grad_mixer, [&](int tap, R sum) {
    p.grad_mixer.put(span.part, span.channel, tap, sum);
    p.grad_skip.put(span.part, span.channel, tap, sum);
  });
}

}  // namespace ng

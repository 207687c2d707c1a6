// A filter whose taps every lane holds in registers, and applies to runs.
#pragma once

#include "ops/conv/strip.cuh"

namespace ng {

template <class R, int kTaps>
struct ShortFilter {
  static constexpr int kPast = kTaps - 1;
  static constexpr int kHalo = round_up(kPast, kRun);

  Values<R, kTaps> taps;

  __device__ void load(const FilterRef& filter, uint32_t channel) {
#pragma unroll
    for (int j = 0; j < kTaps; ++j) taps[j] = filter.at<R>(channel, j);
  }

  // The run of results at `index` and `step` of a strip of inputs.
  template <class Source>
  __device__ RunOf<R> apply(Source& x, int index, int step, R bias = 0) const {
    const auto window = x.template read_with_past<kPast>(index, step);
    RunOf<R> y;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      y[i] = bias;
#pragma unroll
      for (int j = 0; j < kTaps; ++j) y[i] += taps[j] * window[kPast + i - j];
    }
    return y;
  }
};

// Takes the steps of a row from the last to the first, since an input's gradient needs later results'.
template <class R, int kTaps>
class ShortFilterGradient {
 public:
  // Adds to the taps' gradient, and returns that of x.
  __device__ RunOf<R> step_back(const ShortFilter<R, kTaps>& filter, const RunOf<R>& x,
                                const RunOf<R>& grad_y) {
    Values<R, kRun + kTaps - 1> window;
#pragma unroll
    for (int i = 0; i < kRun + kTaps - 1; ++i) {
      // The last lanes' neighbours are the first lanes of the step before this one.
      const int hop = i / kRun;
      const R offered = lane() < hop ? later_[i % kRun] : grad_y[i % kRun];
      window[i] = hop == 0 ? offered : __shfl_sync(kWholeWarp, offered, lane() + hop);
    }
    later_ = grad_y;
    RunOf<R> grad_x{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
        grad_x[i] += filter.taps[j] * window[i + j];
        sums_[j] += x[i] * window[i + j];
      }
    }
    return grad_x;
  }

  // Forgets the taps' gradient so far, after steps that belong to another span.
  __device__ void restart() { sums_ = {}; }

  __device__ void flush(const PartialsRef& partials, int64_t part, uint32_t channel) const {
    R mine = 0;
#pragma unroll
    for (int j = 0; j < kTaps; ++j) {
      const R sum = warp_reduce<Sum>(sums_[j]);
      if (lane() == j) mine = sum;
    }
    partials.put(part, channel, lane(), mine);
  }

 private:
  Values<R, kTaps> sums_{};
  RunOf<R> later_{};
};

}  // namespace ng

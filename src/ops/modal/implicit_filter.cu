// A modal filter written out, and its gradients.
//
// Algorithm: a warp takes a span, and a lane holds four samples of each of its 16 steps. For each mode the
//   span is then an outer product, of the powers at the steps, which the warp shares, and the lane's four
//   powers within a step: one multiply-add a sample and mode, two in backward, and no recurrence to drift.
// Traffic: the filter, or its gradient, once.
// Limits: none. Rows that start off a vector boundary move element by element.
#include "ops/modal/implicit_filter_params.h"
#include "ops/modal/values.cuh"

namespace ng {

inline constexpr int kFilterRun = kFilterStep / kWarpSize;

template <class T>
class FilterSpan {
 public:
  using R = Real<T>;
  using Run = Values<R, kFilterRun>;

  // The lanes fill these for kBatch modes at a time.
  static constexpr int kBatch = 16;
  struct Shared {
    Values<R, kFilterSteps> at_steps[kBatch];
    Values<R, kFilterRun> in_run[kBatch];
    R log_poles[kBatch];
    R residues[kBatch];
  };

  __device__ explicit FilterSpan(const ImplicitFilterParams& p)
      : p_(p),
        channel_(blockIdx.x / static_cast<uint32_t>(p.spans())),
        begin_((blockIdx.x - channel_ * p.spans()) * kFilterSpan),
        count_(min(p.length - begin_, int64_t{kFilterSpan})),
        data_(static_cast<T*>(p.h.data) + channel_ * p.h.stride + begin_),
        whole_(count_ == kFilterSpan && is_aligned(data_)) {}

  __device__ R time(int step) const { return static_cast<R>(begin_ + step * kFilterStep); }
  __device__ int64_t share(int64_t mode) const {
    return (begin_ / kFilterSpan * p_.channels + channel_) * p_.modes.count + mode;
  }

  // Calls visit(mode, residue, powers at the steps, this lane's powers within a step).
  template <class Visit>
  __device__ void for_each_mode(Shared& shared, Visit visit) const {
    for (int64_t first = 0; first < p_.modes.count; first += kBatch) {
      const int count = min(p_.modes.count - first, int64_t{kBatch});
      __syncwarp();
      if (lane() % kBatch < count) prepare(shared, first, lane() % kBatch, lane() / kBatch);
      __syncwarp();
#pragma unroll 1
      for (int m = 0; m < count; ++m) {
        // Past the end, a growing pole could overflow.
        const R at_lane = power(shared.log_poles[m], min(kFilterRun * lane(), count_));
        Run within = shared.in_run[m];
#pragma unroll
        for (int e = 0; e < kFilterRun; ++e) within[e] *= at_lane;
        visit(first + m, shared.residues[m], Values<R, kFilterSteps>(shared.at_steps[m]), within);
      }
    }
  }

  __device__ void load(Run (&runs)[kFilterSteps]) const {
    if (whole_) {
#pragma unroll
      for (int step = 0; step < kFilterSteps; ++step) runs[step] = widen(*vector(step));
      return;
    }
    for_each_sample([&](int step, int e, int i) { runs[step][e] = i < count_ ? load_real<T>(data_, i) : 0; });
  }

  __device__ void store(const Run (&runs)[kFilterSteps]) const {
    if (whole_) {
#pragma unroll
      for (int step = 0; step < kFilterSteps; ++step) *vector(step) = narrow<T>(runs[step]);
      return;
    }
    for_each_sample([&](int step, int e, int i) {
      if (i < count_) store_real<T>(data_, i, runs[step][e]);
    });
  }

 private:
  // Two lanes share the work on a mode.
  __device__ void prepare(Shared& shared, int64_t first, int m, int half) const {
    const R log_pole = p_.modes.log_pole<R>(channel_, first + m);
#pragma unroll
    for (int step = half; step < kFilterSteps; step += 2)
      shared.at_steps[m][step] = step * kFilterStep < count_ ? exp(log_pole * time(step)) : 0;
#pragma unroll
    for (int e = half; e < kFilterRun; e += 2) shared.in_run[m][e] = power(log_pole, e);
    if (half != 0) return;
    shared.log_poles[m] = log_pole;
    shared.residues[m] = p_.modes.residue<R>(channel_, first + m);
  }

  __device__ Packed<T, kFilterRun>* vector(int step) const {
    return reinterpret_cast<Packed<T, kFilterRun>*>(data_) + step * kWarpSize + lane();
  }

  template <class Visit>
  __device__ static void for_each_sample(Visit visit) {
#pragma unroll
    for (int step = 0; step < kFilterSteps; ++step) {
#pragma unroll
      for (int e = 0; e < kFilterRun; ++e) visit(step, e, step * kFilterStep + kFilterRun * lane() + e);
    }
  }

  const ImplicitFilterParams& p_;
  int64_t channel_;
  int64_t begin_;
  int count_;
  T* data_;
  bool whole_;
};

template <class T>
__global__ void __launch_bounds__(kWarpSize) implicit_filter(const __grid_constant__ ImplicitFilterParams p) {
  using Span = FilterSpan<T>;
  __shared__ typename Span::Shared shared;
  const Span span(p);
  typename Span::Run h[kFilterSteps] = {};
  span.for_each_mode(shared, [&](int64_t, auto residue, const auto& at_steps, const auto& within) {
#pragma unroll
    for (int e = 0; e < kFilterRun; ++e) {
#pragma unroll
      for (int step = 0; step < kFilterSteps; ++step) h[step][e] += at_steps[step] * (residue * within[e]);
    }
  });
  span.store(h);
}

template <class T>
__global__ void __launch_bounds__(kWarpSize)
    implicit_filter_backward(const __grid_constant__ ImplicitFilterParams p) {
  using Span = FilterSpan<T>;
  using R = Real<T>;
  __shared__ typename Span::Shared shared;
  const Span span(p);
  typename Span::Run grad[kFilterSteps];
  span.load(grad);
  span.for_each_mode(shared, [&](int64_t mode, R residue, const auto& at_steps, const auto& within) {
    // Sums over the steps, from the last: `total` of their terms, and `ramp` of each term times its step.
    typename Span::Run total{};
    typename Span::Run ramp{};
#pragma unroll
    for (int step = kFilterSteps - 1; step >= 0; --step) {
#pragma unroll
      for (int e = 0; e < kFilterRun; ++e) {
        ramp[e] += total[e];
        total[e] += at_steps[step] * grad[step][e];
      }
    }
    R sum = 0;
    R moment = 0;
#pragma unroll
    for (int e = 0; e < kFilterRun; ++e) {
      sum += within[e] * total[e];
      moment += within[e] * (total[e] * (span.time(0) + (kFilterRun * lane() + e)) + kFilterStep * ramp[e]);
    }
    const R of_half = sum_pair(sum, residue * moment);
    if (lane() % kHalfWarp == 0)
      static_cast<R*>(lane() == 0 ? p.residue_shares : p.log_pole_shares)[span.share(mode)] = of_half;
  });
}

}  // namespace ng

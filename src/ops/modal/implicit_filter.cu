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
  using Run = Vector<R, kFilterRun>;

  // The lanes fill these for kBatch modes at a time.
  static constexpr int kBatch = 16;
  struct Shared {
    Vector<R, kFilterSteps> at_steps[kBatch];
    Vector<R, kFilterRun> in_run[kBatch];
    R log_poles[kBatch];
    R residues[kBatch];
    R gradients[2][kBatch];  // Of the log poles, and of the residues.
  };

  __device__ explicit FilterSpan(const ImplicitFilterParams& p)
      : p_(p),
        channel_(p.extent.spans.quotient(blockIdx.x)),
        begin_(int64_t{p.extent.spans.remainder(blockIdx.x)} * kFilterSpan),
        count_(min(p.extent.length - begin_, int64_t{kFilterSpan})),
        data_(static_cast<T*>(p.h.data) + channel_ * p.h.stride + begin_),
        whole_(count_ == kFilterSpan && is_aligned(data_)) {}

  __device__ R time(int step) const { return static_cast<R>(begin_ + step * kFilterStep); }

  // Calls visit(index in Shared, powers at the steps, this lane's powers within a step) on each mode. With
  // kBackward, that leaves the mode's gradients in Shared.
  template <bool kBackward, class Visit>
  __device__ void for_each_mode(Shared& shared, Visit visit) const {
    for (int first = 0; first < p_.modes.count(); first += kBatch) {
      const int count = min(p_.modes.count() - first, kBatch);
      if (lane() % kBatch < count) prepare(shared, first, lane() % kBatch, lane() / kBatch);
      __syncwarp();
#pragma unroll 2
      for (int m = 0; m < count; ++m) {
        // Past the end, a growing pole could overflow.
        const R at_lane = power(shared.log_poles[m], min(kFilterRun * lane(), count_));
        visit(m, Vector<R, kFilterSteps>(shared.at_steps[m]), shared.in_run[m] * at_lane);
      }
      __syncwarp();
      if (kBackward && lane() < count)
        p_.grad_modes.put(begin_ / kFilterSpan, channel_, first + lane(), shared.gradients[0][lane()],
                          shared.gradients[1][lane()]);
    }
  }

  __device__ void load(Run (&runs)[kFilterSteps]) const {
    if (whole_) {
#pragma unroll
      for (int step = 0; step < kFilterSteps; ++step) runs[step] = widen<Run>(*vector(step));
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
  __device__ void prepare(Shared& shared, int first, int m, int half) const {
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
  int channel_;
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
  span.template for_each_mode<false>(shared, [&](int m, const auto& at_steps, const auto& within) {
    const auto residue = shared.residues[m];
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
  span.template for_each_mode<true>(shared, [&](int m, const auto& at_steps, const auto& within) {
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
    const R of_half = sum_pair(shared.residues[m] * moment, sum);
    if (lane() % kHalfWarp == 0) shared.gradients[lane() / kHalfWarp][m] = of_half;
  });
}

}  // namespace ng

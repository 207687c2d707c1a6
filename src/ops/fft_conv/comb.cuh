// Moves a thread's points between its registers and an operand.
#pragma once

#include "ops/fft_conv/fft.cuh"
#include "ops/fft_conv/product_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

// A thread's share of a window: kTeeth teeth, evenly spaced by whole rows, so that they are one pointer, one
// step and masks. They come in runs of kRadix: real parts, imaginary parts, and real parts that wrap around.
// A step of kUsualStep elements makes the offsets immediates, and kContiguous promises one.
template <class T, int kRadix, int kTeeth, int kUsualStep = 0, bool kContiguous = false>
class Comb {
  using R = Real<T>;
  static constexpr int kRuns = (kTeeth + kRadix - 1) / kRadix;
  static constexpr uint32_t kAll = ~0U >> (32 - kRadix);

 public:
  // The teeth lie at position + i * 2^log_spacing.
  template <class Index>
  __device__ Comb(const WindowOperand& operand, const SignalWindow<Index>& window, Index position,
                  int log_spacing, int log_pitch) {
    const Index row = position >> log_pitch;
    const int log_rows = log_spacing - log_pitch;
    const auto teeth_before = [&](Index bound) {
      return static_cast<int>(min((bound - row + (Index{1} << log_rows) - 1) >> log_rows, Index{kTeeth}));
    };
    // Only whole windows start before their operands.
    const int begin = kTeeth == 2 * kRadix ? teeth_before(window.begin) : 0;
    int end = teeth_before(window.end);
    first_ = static_cast<T*>(operand.data) + window.offset;
    if constexpr (kContiguous) {
      first_ += position;
      step_ = kUsualStep;
    } else {
      const int64_t col = position - (row << log_pitch) - operand.col_lead;
      if (col < 0 || col >= operand.cols) end = 0;
      first_ += row * operand.row_stride + col * operand.col_stride;
      step_ = operand.row_stride << log_rows;
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      masks_[run] = low_bits(end - run * kRadix) & ~low_bits(begin - run * kRadix) & kAll;
  }

  // Teeth outside the operand give zero.
  __device__ void load(Points<R, kRadix>& v) const {
    T raw[3][kRadix] = {};
    for_each_tooth([&](int run, int i, T* element) { raw[run][i] = *element; });
#pragma unroll
    for (int i = 0; i < kRadix; ++i) {
      v[i] = {load_real<T>(raw[0], i), load_real<T>(raw[1], i)};
      if constexpr (kRuns == 3) v[i].re -= load_real<T>(raw[2], i);
    }
  }

  __device__ void store(const Points<R, kRadix>& v) const {
    static_assert(kRuns <= 2);
    for_each_tooth(
        [&](int run, int i, T* element) { store_real<T>(element, 0, run == 0 ? v[i].re : v[i].im); });
  }

  __device__ void add_to(Points<R, kRadix>& v) const {
    Points<R, kRadix> held;
    load(held);
#pragma unroll
    for (int i = 0; i < kRadix; ++i) v[i] = {v[i].re + held[i].re, v[i].im + held[i].im};
  }

  // Starts the window on its way to L2. A warp's teeth of one index share a line, so each lane takes one.
  __device__ void prefetch() const {
    const int i = threadIdx.x % kRadix;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if ((masks_[run] >> i & 1) != 0) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(tooth(run * kRadix + i))));
      }
    }
  }

 private:
  __device__ static uint32_t low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }
  __device__ T* tooth(int i) const { return first_ + i * step_; }

  template <class Visit>
  __device__ void for_each_tooth(Visit visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int teeth = kTeeth - run * kRadix < kRadix ? kTeeth - run * kRadix : kRadix;
      if (kUsualStep != 0 && teeth == kRadix && step_ == kUsualStep && masks_[run] == kAll) {
#pragma unroll
        for (int i = 0; i < kRadix; ++i) visit(run, i, first_ + (run * kRadix + i) * kUsualStep);
      } else if (masks_[run] != 0) {
        size_t address = __cvta_generic_to_global(tooth(run * kRadix));
#pragma unroll
        for (int i = 0; i < kRadix; ++i) {
          if (i < teeth && (masks_[run] >> i & 1) != 0)
            visit(run, i, static_cast<T*>(__cvta_global_to_generic(address)));
          address += step_ * sizeof(T);
          // Keeps this a running sum. Otherwise every multiple of the step is hoisted, and spilled.
          if constexpr (!kContiguous) asm volatile("" : "+l"(address));
        }
      }
    }
  }

  T* first_;
  int64_t step_;
  uint32_t masks_[kRuns];
};

}  // namespace ng

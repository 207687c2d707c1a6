// Moves a thread's points between its registers and an operand.
#pragma once

#include "ops/fft_conv/fft.cuh"
#include "ops/fft_conv/product_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

// A thread's share of a window: 2 * kRadix teeth, evenly spaced by whole rows, so that they are one pointer,
// one step and a mask. The first half are real parts. A step of kUsualStep elements makes the offsets
// immediates, and kContiguous promises one.
template <class T, int kRadix, bool kLowerHalf, int kUsualStep = 0, bool kContiguous = false>
class Comb {
  using R = Real<T>;
  static constexpr uint32_t kAll = ~0U >> (32 - kRadix);

 public:
  // The teeth lie at position + i * 2^log_spacing.
  template <class Index>
  __device__ Comb(const WindowOperand& operand, const Window<Index>& window, Index position, int log_spacing,
                  int log_pitch) {
    const Index row = position >> log_pitch;
    const int log_rows = log_spacing - log_pitch;
    const auto teeth_before = [&](Index bound) {
      return static_cast<int>(min((bound - row + (Index{1} << log_rows) - 1) >> log_rows, Index{2 * kRadix}));
    };
    const int begin = kLowerHalf ? 0 : teeth_before(window.begin);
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
    masks_[0] = low_bits(end) & ~low_bits(begin) & kAll;
    masks_[1] = kLowerHalf ? 0 : low_bits(end - kRadix) & ~low_bits(begin - kRadix) & kAll;
  }

  // Teeth outside the operand give zero.
  __device__ void load(Points<R, kRadix>& v) const {
    T raw[2][kRadix] = {};
    for_each_tooth([&](int half, int i, T* element) { raw[half][i] = *element; });
#pragma unroll
    for (int i = 0; i < kRadix; ++i) v[i] = {load_real<T>(raw[0], i), load_real<T>(raw[1], i)};
  }

  __device__ void store(const Points<R, kRadix>& v) const {
    for_each_tooth(
        [&](int half, int i, T* element) { store_real<T>(element, 0, half == 0 ? v[i].re : v[i].im); });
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
    for (int half = 0; half < (kLowerHalf ? 1 : 2); ++half) {
      if ((masks_[half] >> i & 1) != 0) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(tooth(half * kRadix + i))));
      }
    }
  }

 private:
  __device__ static uint32_t low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }
  __device__ T* tooth(int i) const { return first_ + i * step_; }

  template <class Visit>
  __device__ void for_each_tooth(Visit visit) const {
#pragma unroll
    for (int half = 0; half < (kLowerHalf ? 1 : 2); ++half) {
      if (kUsualStep != 0 && step_ == kUsualStep && masks_[half] == kAll) {
#pragma unroll
        for (int i = 0; i < kRadix; ++i) visit(half, i, first_ + (half * kRadix + i) * kUsualStep);
      } else if (masks_[half] != 0) {
        size_t address = __cvta_generic_to_global(tooth(half * kRadix));
#pragma unroll
        for (int i = 0; i < kRadix; ++i) {
          if ((masks_[half] >> i & 1) != 0)
            visit(half, i, static_cast<T*>(__cvta_global_to_generic(address)));
          address += step_ * sizeof(T);
          // Keeps this a running sum. Otherwise every multiple of the step is hoisted, and spilled.
          if constexpr (!kContiguous) asm volatile("" : "+l"(address));
        }
      }
    }
  }

  T* first_;
  int64_t step_;
  uint32_t masks_[2];
};

}  // namespace ng

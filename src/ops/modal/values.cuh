// Arithmetic in FP32 or FP64, for kernels that give each warp work of its own.
#pragma once

#include "runtime/cuda/reduce.cuh"

namespace ng {

inline constexpr int kHalfWarp = kWarpSize / 2;

// Aligned for the widest access to shared memory.
template <class R, int N>
using Vector = Values<R, N,
                      sizeof(R) * N % 16 == 0  ? 16
                      : sizeof(R) * N % 8 == 0 ? 8
                                               : 4>;

// A pole to the power of `exponent`. Repeated products would multiply the pole's rounding error by it.
template <class R, class Exponent>
__device__ R power(R log_pole, Exponent exponent) {
  return exp(log_pole * static_cast<R>(exponent));
}

// Such a power in two parts, for a state that it multiplies again and again. Near 1, one part would be off by
// the same fraction each time.
template <class R>
class Decay {
 public:
  Decay() = default;
  __device__ Decay(R log_pole, int exponent) {
    const R logarithm = log_pole * exponent;
    const bool near_one = fabs(logarithm) < static_cast<R>(0.25);
    high_ = near_one ? 1 : exp(logarithm);
    low_ = near_one ? expm1(logarithm) : 0;
  }

  __device__ R operator()(R state, R added) const { return fma(high_, state, fma(low_, state, added)); }

 private:
  R high_ = 0;
  R low_ = 0;
};

// The value of the lane that lies `distance` earlier in a scan, which runs down the lanes if kBack.
template <bool kBack, class R>
__device__ R from_earlier_lane(R value, int distance) {
  return kBack ? __shfl_down_sync(kWholeWarp, value, distance) : __shfl_up_sync(kWholeWarp, value, distance);
}

// Two sums over the warp for the shuffles of one: its first half gets that of `a`, and its second that of
// `b`.
template <class R>
__device__ R sum_pair(R a, R b) {
  const bool first = lane() < kHalfWarp;
  return warp_reduce<Sum, kHalfWarp>((first ? a : b) + __shfl_xor_sync(kWholeWarp, first ? b : a, kHalfWarp));
}

}  // namespace ng

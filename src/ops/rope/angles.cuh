// RoPE's angles, as its kernels read them.
#pragma once

#include "ops/rope/rope_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

// The equivalent angle near [-pi, pi], where the special-function unit is accurate.
__device__ inline float reduce_angle(float angle) {
  const float turns = nearest_integer(angle * 0.159154943F);
  return fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
}

// x * cosine, less or plus `other`. Both terms are rounded, so that all kernels give the same bits.
__device__ inline float turned(float x, float cosine, float other, bool subtracts) {
  return fmaf(other, subtracts ? -1.0F : 1.0F, __fmul_rn(x, cosine));
}

// The angles of kPaddingToken and of kNoPosition.
__device__ const Packed<float, 8> kStandInAngles[2] = {{}, {~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U, ~0U}};

// A run of the angles of `position`: zeros for kPaddingToken, and NaN for kNoPosition. Only the address
// depends on which it is, since a branch would hold back the loads that follow.
template <int V>
__device__ Packed<float, V> load_angles(const float* angles, int64_t stride, int position) {
  const void* stand_in = kStandInAngles + (position != kPaddingToken);
  return load<float, V>(position >= 0 ? angles + position * stride : stand_in, 0);
}

}  // namespace ng

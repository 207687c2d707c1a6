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

// A run of the angles of `position`: zeros for kPaddingToken, and NaN for kNoPosition.
template <int V>
__device__ Packed<float, V> load_angles(const float* angles, int64_t stride, int position) {
  if (position >= 0) return load<float, V>(angles, position * stride);
  Floats<V> fill;
#pragma unroll
  for (int i = 0; i < V; ++i) fill[i] = position == kPaddingToken ? 0.0F : float_of(0x7FFFFFFFU);
  return pack<float>(fill);
}

}  // namespace ng

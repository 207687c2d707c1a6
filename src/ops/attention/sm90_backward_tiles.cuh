// What the kernels of Hopper's backward pass of dense attention share.
#pragma once

#include "ops/attention/sm90_backward_params.h"
#include "runtime/cuda/overlap.cuh"
#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/wgmma.cuh"
#include "runtime/cuda/window.cuh"

namespace ng::sm90_backward {

// A warp's part of a tile of the queries' sums: 16 queries by 64 channels, as eight vectors for each lane.
inline constexpr int kWarpSums = kWarpRows * 64;

// Two blocks of sums, times `factor`, as mma()'s `a`.
template <class T>
__device__ Words<4> round_sixteen(const Floats<4>* sums, float factor) {
  Words<4> words;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = pack_pair<T>(sums[i / 2][i % 2 * 2] * factor, sums[i / 2][i % 2 * 2 + 1] * factor);
  return words;
}

}  // namespace ng::sm90_backward

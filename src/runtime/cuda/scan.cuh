// Prefix sums across threads.
#pragma once

#include "runtime/cuda/reduce.cuh"

namespace ng {

// The sum of this lane's value and those of every kStep-th lane before it.
template <int kStep = 1, class Value>
__device__ Value warp_prefix_sum(Value value) {
#pragma unroll
  for (int distance = kStep; distance < kWarpSize; distance *= 2) {
    const Value earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// For a block of 1,024 threads, all of which must call. Returns `total` plus the values of the threads before
// this one, and adds those of all threads to `total`.
template <class Value>
__device__ Value block_sum_before(Value value, Value& total) {
  __shared__ Value of_warps[kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const Value in_warp = warp_prefix_sum(value);
  __syncthreads();
  if (lane() == kWarpSize - 1) of_warps[warp] = in_warp;
  __syncthreads();
  const Value through_warp = warp_prefix_sum(of_warps[lane()]);
  const Value before = total + __shfl_sync(kWholeWarp, through_warp, warp) - of_warps[warp] + in_warp - value;
  total += __shfl_sync(kWholeWarp, through_warp, kWarpSize - 1);
  return before;
}

}  // namespace ng

// Who clears a tile of the queries' sums: the first block to ask, shortly before it adds to them. The zeros
// then stay in L2, and take no time of their own.
#pragma once

#include "ops/attention/sm90_backward_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng::pipelined {

enum SumsState : uint32_t { kStale, kClaimed, kCleared };

template <int kTeam>
__device__ void clear_sums(const BackwardParams& own, int64_t tile) {
  float* sums = own.query_sums + tile * kTileElements + threadIdx.x % kTeam * 4;
#pragma unroll 1
  for (int i = 0; i < kTileElements; i += 16 * kTeam, sums += 16 * kTeam) {
#pragma unroll
    for (int j = 0; j < 4; ++j) store_global(sums, 4 * kTeam * j, Packed<float, 4>{});
  }
}

// A whole warp calls. It waits for nothing once it has the claim, so whoever waits for it will go on.
__device__ inline void clear_if_first(const BackwardParams& own, uint32_t tile) {
  uint32_t* state = own.states + tile;
  if (!__any_sync(kWholeWarp, lane() == 0 && atomicMax(state, kClaimed) == kStale)) return;
  clear_sums<kWarpSize>(own, tile);
  __syncwarp();
  if (lane() == 0)
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(state), "r"(uint32_t{kCleared}) : "memory");
}

// After clear_if_first().
__device__ inline void wait_until_cleared(const BackwardParams& own, uint32_t tile) {
  uint32_t state;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(state) : "l"(own.states + tile) : "memory");
  } while (state != kCleared);
}

}  // namespace ng::pipelined

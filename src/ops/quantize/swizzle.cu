// Reorders blocks' scales for Blackwell's tensor cores.
//
// Algorithm: a thread gathers one word of the result.
// Traffic: writes coalesce. Reads take a word of each sector, and neighbouring tiles find the rest in L2.
#include "ops/quantize/swizzle_params.h"

namespace ng {

template <Blocks kBlocks>
__global__ void __launch_bounds__(kSwizzleThreads) swizzle_scales(const __grid_constant__ SwizzleParams p) {
  const int64_t index = int64_t{blockIdx.x} * kSwizzleThreads + threadIdx.x;
  if (index < p.word_count) p.words[index] = swizzled_word<kBlocks>(p, index);
}

}  // namespace ng

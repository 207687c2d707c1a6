// Zeros for the rows whose scores a bias has swamped.
//
// Algorithm: each lane tests one log_sum_exp, and the warp clears the heads that need it together.
// Traffic: log_sum_exp, and the heads that are cleared.
// Limits: contiguous heads, of 16-bit elements or wider.
#include "ops/attention/swamped_rows_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

__global__ void __launch_bounds__(kSwampedRowThreads)
    clear_swamped_rows(const __grid_constant__ SwampedRowsParams p) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t index = int64_t{blockIdx.x} * kSwampedRowThreads + threadIdx.x;
  const bool is_swamped = index < p.count && p.log_sum_exp[index] < kLeastLogSumExp;
  if (is_swamped) p.log_sum_exp[index] = p.cleared;
  for (uint32_t rows = __ballot_sync(kWholeWarp, is_swamped); rows != 0; rows &= rows - 1) {
    uint16_t* head = p.head_of(index - lane + __ffs(rows) - 1);
    for (int64_t word = lane; word < p.words; word += kWarpSize) head[word] = 0;
  }
}

}  // namespace ng

// The sums of several parameters' gradients over batch rows, spans of time and groups of channels.
//
// Algorithm: a thread takes an element that has few addends, and a warp one that has many.
// Traffic: the shares were just written, and are still in L2.
#include "ops/modal/modes_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <class Value>
__global__ void __launch_bounds__(kGradientSumThreads)
    sum_gradients(const __grid_constant__ GradientSumParams p) {
  int which = 0;
  while (blockIdx.x >= p.end_block[which]) ++which;
  const GradientSum& sum = p.sums[which];
  const int team = p.team[which];
  const int64_t block = blockIdx.x - (which == 0 ? 0 : p.end_block[which - 1]);
  const int64_t thread = block * kGradientSumThreads + threadIdx.x;
  const int64_t element = team == 1 ? thread : thread / kWarpSize;
  if (element >= sum.rows * sum.cols) return;
  const int64_t row = element / sum.cols;
  const int64_t col = element - row * sum.cols;

  const int member = threadIdx.x & (team - 1);
  Value total = 0;
#pragma unroll 2
  for (int64_t i = member; i < sum.addends(); i += team)
    total += static_cast<const Value*>(sum.shares)[sum.index(row, col, i)];
  if (team > 1) total = warp_reduce<Sum>(total);
  if (member == 0) sum.gradient.set(row, col, total);
}

}  // namespace ng

// A thread finds one token's position. Each block first checks every sequence.
#include "ops/rope/positions_params.h"

namespace ng {

__global__ void __launch_bounds__(kPositionThreads) list_positions(const __grid_constant__ PositionParams p) {
  bool valid = true;
  for (int64_t sequence = threadIdx.x; sequence < p.sequences; sequence += kPositionThreads)
    valid &= p.fault(sequence) == SequenceFault::kNone;
  valid = __syncthreads_and(valid);
  const uint32_t row = blockIdx.x * kPositionThreads + threadIdx.x;
  if (row < p.tokens) p.table[row] = valid ? p.position(p.place(static_cast<int>(row))) : kNoPosition;
}

}  // namespace ng

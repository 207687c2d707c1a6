// Copies rows between two groupings, and separate matrices into one buffer.
//
// Traffic: each byte is read once and written once, in the widest units that the addresses allow.
#include "ops/grouped/moves_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

// A warp takes one row of a tile of the result.
template <int kBytes>
__global__ void __launch_bounds__(kMoveThreads) regroup(const __grid_constant__ RegroupParams p) {
  static_assert(kRegroupRows * kWarpSize == kMoveThreads && kGroupTile % kRegroupRows == 0);
  const int padded_row = blockIdx.x * kRegroupRows + threadIdx.x / kWarpSize;
  const Group g = p.to.owner(padded_row / kGroupTile);
  const int row = padded_row - g.first_tile * kGroupTile;
  if (g.index < p.to.count && row < g.rows)
    p.move<MoveUnit<kBytes>>(g, row, threadIdx.x % kWarpSize, kWarpSize);
}

// A thread takes one unit.
template <int kBytes>
__global__ void __launch_bounds__(kMoveThreads) stack(const __grid_constant__ StackParams p) {
  const auto blocks_per_group = static_cast<uint32_t>(ceil_div(p.rows * p.cols, kMoveThreads));
  const int64_t unit = int64_t{blockIdx.x % blocks_per_group} * kMoveThreads + threadIdx.x;
  if (unit < p.rows * p.cols)
    p.move<MoveUnit<kBytes>>(blockIdx.x / blocks_per_group, unit / p.cols, unit % p.cols);
}

}  // namespace ng

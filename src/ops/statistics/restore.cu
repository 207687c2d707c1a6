// The values of either orientation's codes, in the layout of the matrix that they were made from.
//
// Algorithm: a block takes a 128x128 tile, and a thread one strip at a time.
// Traffic: the codes and the values once.
#include "ops/statistics/restore_params.h"

namespace ng {

__global__ void __launch_bounds__(kTileThreads) restore_tiles(const __grid_constant__ RestoreParams p) {
  const StripTile tile = p.out.tile(blockIdx.x);
#pragma unroll 1
  for (int strip = threadIdx.x; strip < kStripsInTile; strip += kTileThreads) p.restore_strip(tile, strip);
}

}  // namespace ng

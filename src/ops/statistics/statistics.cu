// Statistics of a matrix, and of what its codes lose.
//
// Algorithm: a block takes a 128x128 tile, four strips to a thread, and a warp takes each of its blocks. A
//   second kernel gives each group a block, which joins its tiles and then its record. Both reduce in a fixed
//   order, with no atomics.
// Traffic: x and its codes once, and x again if blocks are measured. Types are chosen at run time, so that
//   three instances serve every format.
#include "ops/statistics/statistics_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <bool kCoded>
__global__ void __launch_bounds__(kStatisticsThreads)
    measure_tiles(const __grid_constant__ StatisticsParams p) {
  constexpr int kWarps = kStatisticsThreads / kWarpSize;
  __shared__ double shares[kWarps][kStatistics];

  const StripTile tile = p.x.tile(blockIdx.x);
  if (tile.rows <= 0) return;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  ValueTally tally;
#pragma unroll 1
  for (int strip = threadIdx.x; strip < kStripsInTile; strip += kStatisticsThreads)
    tally.add_strip<kCoded>(p, tile, strip);

  if (p.block_rows > 0) {
    const TileBlocks blocks(p, tile);
    for (int block = warp; block < blocks.count(); block += kWarps) {
      const Magnitudes own = blocks.magnitudes(block, lane, kWarpSize);
      tally.add_block({-warp_reduce<Max>(-own.least), warp_reduce<Max>(own.largest)});
    }
  }

  double statistics[kStatistics];
  tally.write(statistics);
#pragma unroll
  for (int which = 0; which < kStatistics; ++which) {
    double value = statistics[which];
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
      value = joined(which, value, __shfl_xor_sync(kWholeWarp, value, distance));
    if (lane == 0) shares[warp][which] = value;
  }
  __syncthreads();
  if (threadIdx.x >= kStatistics) return;
  double total = shares[0][lane];
  for (int other = 1; other < kWarps; ++other) total = joined(lane, total, shares[other][lane]);
  p.partials[int64_t{blockIdx.x} * kStatistics + lane] = total;
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) record_tiles(const __grid_constant__ StatisticsParams p) {
  constexpr int kTeams = kThreads / kStatistics;
  __shared__ double shares[kTeams][kStatistics];

  const Group group = p.x.groups[blockIdx.x];
  const int team = threadIdx.x / kStatistics;
  const int which = threadIdx.x % kStatistics;
  const bool is_new = p.records[int64_t{group.index} * kStatistics + kStatTensors] == 0.0;
  const double* partials = p.partials + group.first_tile * p.x.tiles_across() * kStatistics;
  const int64_t tiles = group.tiles() * p.x.tiles_across();
  double total = no_statistic(which);
#pragma unroll 8
  for (int64_t tile = team; tile < tiles; tile += kTeams)
    total = joined(which, total, partials[tile * kStatistics + which]);
  shares[team][which] = total;
  __syncthreads();
  if (team > 0) return;
  for (int other = 1; other < kTeams; ++other) total = joined(which, total, shares[other][which]);
  p.record(group.index, which, is_new, total);
}

}  // namespace ng

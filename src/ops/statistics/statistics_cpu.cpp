#include "ops/statistics/statistics.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

void measure_tile(const StatisticsParams& p, int64_t index) {
  const StripTile tile = p.x.tile(index);
  if (tile.rows <= 0) return;
  ValueTally tally;
  for (int strip = 0; strip < kStripsInTile; ++strip) {
    if (p.codes.operand.codes.data != nullptr) {
      tally.add_strip<true>(p, tile, strip);
    } else {
      tally.add_strip<false>(p, tile, strip);
    }
  }
  if (p.block_rows > 0) {
    const TileBlocks blocks(p, tile);
    for (int block = 0; block < blocks.count(); ++block) tally.add_block(blocks.magnitudes(block, 0, 1));
  }
  tally.write(p.partials + index * kStatistics);
}

void record_group(const StatisticsParams& p, const Group& group) {
  const bool is_new = p.records[int64_t{group.index} * kStatistics + kStatTensors] == 0.0;
  const double* partials = p.partials + group.first_tile * p.x.tiles_across() * kStatistics;
  for (int which = 0; which < kStatistics; ++which) {
    double total = no_statistic(which);
    for (int64_t tile = 0; tile < group.tiles() * p.x.tiles_across(); ++tile)
      total = joined(which, total, partials[tile * kStatistics + which]);
    p.record(group.index, which, is_new, total);
  }
}

}  // namespace

void measure_cpu(const StatisticsParams& p) {
  cpu::parallel_for(p.x.tiles(), [&](int64_t tile) { measure_tile(p, tile); });
  for (int group = 0; group < p.x.groups.count; ++group) record_group(p, p.x.groups[group]);
}

}  // namespace ng::ops

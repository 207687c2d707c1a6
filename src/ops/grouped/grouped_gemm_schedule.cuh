// The order in which Hopper's grouped product takes the tiles of all groups' results, and the warp that finds
// them.
//
// Tiles are numbered group by group. Within a group they run down bands of kBand row tiles, so that those in
// flight cover a near square and share their operands in L2, and a cluster's two mostly share their columns.
#pragma once

#include "ops/grouped/grouped_gemm_stages.cuh"

namespace ng::grouped {

struct Tile {
  Group group;
  int row;  // In the group's result.
  int col;
  int rows;  // Zero for a tile that only keeps the other block of its cluster company.
};

template <bool kOverRows>
class Schedule {
 public:
  __device__ explicit Schedule(const GroupedGemmParams& p) : p_(p), col_tiles_(ceil_div(p.n, kTileCols)) {
    // Both blocks of a cluster must take equally many steps, so here they never part at a group's end.
    per_group_ = round_up(ceil_div(p.m, kTileRows) * col_tiles_, kCluster);
    count_ = kOverRows ? p.groups.count * per_group_ : p.groups.left_over().first_tile * col_tiles_;
  }

  // Whether the cluster that holds this tile has anything to do.
  __device__ bool reaches(uint32_t index) const { return index / kCluster * kCluster < count_; }

  __device__ Tile operator[](uint32_t index) const {
    const Group g =
        kOverRows ? p_.groups[index / per_group_] : p_.groups.owner(min(index, count_ - 1) / col_tiles_);
    const uint32_t wanted = index - (kOverRows ? g.index * per_group_ : g.first_tile * col_tiles_);
    const int m = kOverRows ? p_.m : g.rows;
    const uint32_t row_tiles = (m + kTileRows - 1) / kTileRows;
    const uint32_t place = min(wanted, row_tiles * col_tiles_ - 1);
    const uint32_t top = place / (kBand * col_tiles_) * kBand;
    const uint32_t height = min(kBand, row_tiles - top);
    const uint32_t in_band = place - top * col_tiles_;
    const int row = (top + in_band % height) * kTileRows;
    return {g, row, static_cast<int>(in_band / height * kTileCols),
            place == wanted ? min(m - row, kTileRows) : 0};
  }

 private:
  static constexpr uint32_t kBand = 16;

  const GroupedGemmParams& p_;
  uint32_t col_tiles_;
  uint32_t per_group_;
  uint32_t count_;
};

// Without steps if there is nothing to multiply.
template <class C, class List>
__device__ Job job_of(const GroupedGemmParams& p, const List& list, const Schedule<C::kOverRows>& schedule,
                      uint32_t index) {
  const Tile tile = schedule[index];
  const Tile other = schedule[index ^ 1];
  const Group& g = tile.group;
  char* out = p.out_of(g, list);
  if (C::kOverRows && out == nullptr) return {};
  const int k = C::kOverRows ? p.k_of(g) : p.k;
  return {{out + tile.row * p.out_stride, g.index, tile.row, tile.col, tile.rows,
           (k + C::kStep - 1) / C::kStep, p.factor(g)},
          p.a.steps.into(p.a.data, g),
          p.b_of(g, list),
          p.a.scales_of(g, tile.row),
          p.b.scales_of(g, C::col_of_half(tile.col, 0, p.n)),
          k,
          g.index == other.group.index && tile.col == other.col};
}

// A warp of the cluster's first block takes the next pair of tiles while the present one loads, and sends
// each block its job. No tile is promised to a block, so multiprocessors that other work holds, such as a
// collective's, delay nothing.
template <class C, class List>
__device__ void find_jobs(const HopperParams& hopper, const GroupedGemmParams& p, const List& list,
                          Shared<C>& shared) {
  const Schedule<C::kOverRows> schedule(p);
  const int rank = lane() % kCluster;
  for (uint32_t sent = 0;; ++sent) {
    shared.job_taken.wait(sent % 2 ^ 1);
    Job job{};
    bool reached = true;
    while (reached && job.work.steps == 0) {  // A pair's two tiles have equally many.
      const uint32_t index =
          __shfl_sync(kWholeWarp, lane() == 0 ? atomicAdd(hopper.taken, 1) : 0, 0) * kCluster + rank;
      reached = schedule.reaches(index);
      if (reached) job = job_of<C>(p, list, schedule, index);
    }
    if (lane() < kCluster) shared.job_sent.send(rank, shared.job, job);
    if (!reached) return;
  }
}

}  // namespace ng::grouped

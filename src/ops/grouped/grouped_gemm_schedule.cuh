// The order in which Hopper's grouped product takes the tiles of all groups' results.
//
// Tiles are numbered group by group. Within a group they run down bands of kBand row tiles, so that those in
// flight cover a near square and share their operands in L2, and a cluster's two mostly share their columns.
#pragma once

#include "ops/grouped/grouped_gemm_sm90_params.h"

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

}  // namespace ng::grouped

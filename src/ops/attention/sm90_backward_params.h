// The shape of Hopper's backward pass of dense attention, which planning and the kernels share.
#pragma once

#include "ops/attention/sm90_params.h"

namespace ng::pipelined {

inline constexpr int kTileElements = 8192;  // Of a tile of queries: 64 of size 128, or 128 of size 64.
inline constexpr int kBackwardSharedBytes = 196 * 1024;
// A warp's part of a tile of the queries' sums: 16 queries by 64 channels, as eight vectors for each lane.
inline constexpr int kWarpSums = kWarpRows * 64;
inline constexpr int kAroundThreads = 256;  // Of the kernels before and after.

struct BackwardWindows {
  Window query;
  Window key;
  Window value;
  Window grad_out;
  Window grad_key;
  Window grad_value;
};

struct BackwardParams {
  // For each tile of queries, by sequence and head: the sums of their gradients, as the warps hold them;
  float* query_sums;
  float* statistics;  // and their levels, and then their deltas, each by place_of_column().
  uint32_t* states;   // Of those sums: see sm90_backward_sums.cuh.
  int query_tiles;
  int key_tiles;
  int lanes;       // Key heads of all sequences.
  int section;     // Lanes whose blocks run together.
  int first_wave;  // The blocks of a section that start at once.
  Reach reach;

  // The tiles of `height` queries that see any of the keys from `first` on.
  NG_PORTABLE Tiles seeing(int first, int height, int queries, int keys) const {
    const int last = (first + kKeys < keys ? first + kKeys : keys) - 1;
    return Tiles::holding(first - reach.most, last - reach.least, queries, height);
  }
};

}  // namespace ng::pipelined

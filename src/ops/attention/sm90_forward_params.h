// The shape of Hopper's forward pass of dense attention, which planning and the kernel share.
#pragma once

#include "ops/attention/sm90_params.h"

namespace ng::pipelined {

inline constexpr int kForwardQueries = 128;  // Of a job.
inline constexpr int kForwardSharedBytes = 225 * 1024;

struct ForwardWindows {
  Window query;
  Window key;
  Window value;
  Window out;
};

struct ForwardParams {
  int* taken;  // Counts the jobs that follow each block's first.
  int query_tiles;
  int heads;    // Query heads of all sequences.
  int section;  // Heads whose jobs run together.
  Reach reach;

  // The tiles of keys that a job's queries see. If they see none, it is one that the mask hides.
  NG_PORTABLE Tiles seen_from(int first, int queries, int keys) const {
    const int last = (first + kForwardQueries < queries ? first + kForwardQueries : queries) - 1;
    const Tiles tiles = Tiles::holding(first + reach.least, last + reach.most, keys, kKeys);
    return tiles.begin < tiles.end ? tiles : Tiles{0, 1};
  }
};

}  // namespace ng::pipelined

// The shape of Hopper's backward pass of dense attention, which planning and the kernels share.
#pragma once

#include "ops/attention/attention_params.h"
#include "runtime/cuda/window_params.h"

namespace ng::sm90_backward {

inline constexpr int kKeys = 128;           // A block's.
inline constexpr int kTileElements = 8192;  // Of a tile of queries: 64 of size 128, or 128 of size 64.
inline constexpr int kThreads = 384;
inline constexpr int kSharedBytes = 196 * 1024;
inline constexpr int kWarpRows = 16;
inline constexpr int kAroundThreads = 256;  // Of the kernels before and after.

struct Windows {
  Window query;
  Window key;
  Window value;
  Window grad_out;
  Window grad_key;
  Window grad_value;
};

struct Params {
  // For each tile of queries, by sequence and head: the sums of their gradients, as the warps hold them;
  float* query_sums;
  float* statistics;  // and their levels, and then their deltas, each by place_of_column().
  int query_tiles;
  int key_tiles;
  int lanes;       // Key heads of all sequences.
  int section;     // Lanes whose blocks run together.
  int first_wave;  // The blocks of a section that start at once.
  // A query sees the keys from its own position plus `least` to that plus `most`.
  int least;
  int most;

  struct Tiles {
    int begin;
    int end;
  };
  // The tiles of `height` queries that see any of the keys from `first` on.
  NG_PORTABLE Tiles seeing(int first, int height, int queries, int keys) const {
    const int last = (first + kKeys < keys ? first + kKeys : keys) - 1;
    const auto begin = static_cast<int>(clamped(first - most, 0, queries));
    const auto end = static_cast<int>(clamped(last - least + 1, 0, queries));
    return begin < end ? Tiles{begin / height, (end + height - 1) / height} : Tiles{0, 0};
  }
};

}  // namespace ng::sm90_backward

// What Hopper's pipelined passes of dense attention have in common.
#pragma once

#include "ops/attention/attention_params.h"
#include "runtime/cuda/window_params.h"

namespace ng::pipelined {

inline constexpr int kKeys = 128;     // Of a tile.
inline constexpr int kThreads = 384;  // Two warpgroups multiply, and a thread of the third loads.
inline constexpr int kWarpRows = 16;

// A query sees the keys from its own position plus `least` to that plus `most`.
struct Reach {
  int least;
  int most;
};

struct Tiles {
  int begin;
  int end;

  // Those of `height` that hold any of the positions from `first` to `last`, in an axis of `length`.
  NG_PORTABLE static Tiles holding(int first, int last, int length, int height) {
    const auto begin = static_cast<int>(clamped(first, 0, length));
    const auto end = static_cast<int>(clamped(last + 1, 0, length));
    return begin < end ? Tiles{begin / height, (end + height - 1) / height} : Tiles{0, 0};
  }
};

}  // namespace ng::pipelined

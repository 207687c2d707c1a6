// What the warps of Hopper's grouped product share: its configuration, and a ring of stages in shared memory.
#pragma once

#include "ops/grouped/grouped_gemm_sm90_params.h"
#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/window.cuh"

namespace ng::grouped {

inline constexpr int kStages = 4;
inline constexpr int kMultiplyingWarps = 8;
inline constexpr int kHalf = kTileCols / 2;

template <class AType, class BType, class OutType, Sums sums, bool transposed_a, bool transposed_b,
          bool over_rows, bool bias>
struct Config {
  using A = AType;
  using B = BType;
  using Out = OutType;
  static constexpr Sums kSums = sums;
  static constexpr bool kTransposedA = transposed_a;
  static constexpr bool kTransposedB = transposed_b;
  static constexpr bool kOverRows = over_rows;
  static constexpr bool kBias = bias;
  static constexpr bool kScaled = sums == Sums::kSquares || sums == Sums::kRuns;
  static constexpr int kStep = kWindowBytes / sizeof(A);  // Elements of the sum in a stage.
  static constexpr int kScalesOfB = sums == Sums::kRuns ? kTileCols : kTileCols / kScaleBlock;
  static constexpr int kOutPanels = sums == Sums::kRuns ? 1 : 2;  // A warp's; b's scales take the room.
};

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// What the loading warp tells the others of a tile.
struct Work {
  char* out;  // The tile's first row.
  int group;
  int col;
  int rows;
  int steps;  // Zero ends the kernel.
  float factor;
};

// Where the scale of a column lies. A thread holds pairs of columns that are 8 apart, and reads two at once.
__device__ inline int place_of_scale(int col) {
  return col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2;
}

template <class C>
struct Shared {
  struct Stage {
    char a[kTileRows * kWindowBytes];
    char b[kTileCols * kWindowBytes];
  };
  struct Scales {
    float a[kTileRows];
    float b[C::kScalesOfB];
  };

  Stage stages[kStages];
  char results[kMultiplyingWarps][C::kOutPanels][kOutBox * kWindowBytes];
  Scales scales[kStages];
  Work work[2 * kStages];  // A tile takes at least one stage, which bounds how far the loads run ahead.
  Gate filled[kStages];
  Gate emptied[kStages];  // In both blocks of the cluster, since either may write the stage.
};

// A place in the ring.
struct Turn {
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
};

}  // namespace ng::grouped

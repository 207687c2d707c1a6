// What the warps of Hopper's grouped product share: its configuration, and a ring of stages in shared memory.
#pragma once

#include "ops/grouped/grouped_gemm_sm90_params.h"
#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/window.cuh"

namespace ng::grouped {

inline constexpr int kStages = 4;
// A tile takes at least one stage, so the loads never wait for these.
inline constexpr int kWorks = 2 * kStages;
inline constexpr int kMultiplyingWarps = 8;
inline constexpr int kHalf = kTileCols / 2;

template <class AType, class BType, class OutType, Sums sums, bool transposed_a, bool transposed_b,
          bool over_rows, bool bias, bool paired = false>
struct Config {
  using A = AType;
  using B = BType;
  using Out = OutType;
  static constexpr Sums kSums = sums;
  static constexpr bool kTransposedA = transposed_a;
  static constexpr bool kTransposedB = transposed_b;
  static constexpr bool kOverRows = over_rows;
  static constexpr bool kBias = bias;
  // A tile's halves are the same columns of the result's two halves, which are multiples of kHalf wide.
  static constexpr bool kPaired = paired;
  static constexpr bool kByColumn = sums == Sums::kRuns;  // Each has its own scale.
  static constexpr bool kScaled = sums == Sums::kSquares || kByColumn;
  static constexpr int kStep = kWindowBytes / sizeof(A);  // Elements of the sum in a stage.
  static constexpr int kScalesOfB = kByColumn ? kTileCols : kTileCols / kScaleBlock;
  static constexpr int kOutPanels = kByColumn ? 1 : 2;  // A warp's; b's scales take the room.

  // Where a half of the tile at `col` begins in a result that has `n` columns.
  __device__ static int col_of_half(int col, int half, int n) {
    return kPaired ? col / 2 + half * (n / 2) : col + half * kHalf;
  }
};

// What the loading warp tells the others of a tile.
struct Work {
  char* out;  // The tile's first row.
  int group;
  int row;
  int col;
  int rows;
  int steps;  // Zero ends the kernel.
  float factor;
};

// All that the loads of a tile need.
struct alignas(16) Job {
  Work work;
  const char* a;
  const char* b;
  const float* a_scales;
  const float* b_scales;
  int k;
  int shares_b;
};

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
  Work work[kWorks];
  Job job;
  Gate job_sent;
  Gate job_taken;  // By both blocks. That of the first is used.
  Gate work_read[kWorks];
  Gate filled[kStages];
  Gate emptied[kStages];  // In both blocks of the cluster, since either may write the stage.

  __device__ static Shared& of_block() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<Shared*>(memory);
  }
};

// A place in the ring.
struct Turn {
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
};

}  // namespace ng::grouped

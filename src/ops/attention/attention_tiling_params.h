// How the CUDA kernels divide attention among blocks.
//
// A block owns a tile of rows of the scores, and streams tiles of columns past it. Rows are queries, except
// in the kernel for the gradients of keys and values, which works on the transpose.
#pragma once

#include "core/divisor.h"

namespace ng::tiled {

// What a kernel is specialised on, besides types and its TileShape.
enum Feature : uint32_t {  // NOLINT(performance-enum-size)
  kAligned = 1U << 0,      // Every row is whole vectors of 16 bytes.
  kSliced = 1U << 1,       // A head is wider than its tiles. Each block writes a slice of its columns.
  // Scores are scaled before the softmax and not within it: for bias, ALiBi, a scale below zero, and FP32.
  kAdjusted = 1U << 2,
  kHidden = 1U << 3,
  kHoles = 1U << 4,
  kDropout = 1U << 5,
  kPaged = 1U << 6,
  kSplit = 1U << 7,       // Several blocks may share a row's keys.
  kWarpgroups = 1U << 8,  // Products are wgmma.
  kBiasSums = 1U << 9,    // Each row's sum of the scores' gradient is wanted.
};

// The gradients that a kernel of backward writes.
enum Gradient : uint32_t {  // NOLINT(performance-enum-size)
  kOfQuery = 1U << 0,
  kOfKey = 1U << 1,
  kOfValue = 1U << 2,
};

inline constexpr int kStripRows = 16;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kMergeThreads = 128;
inline constexpr int kMergedColumns = 128;  // By one warp.
inline constexpr int kSumThreads = 256;

// What the gradient of the queries leaves for the kernels after it.
struct alignas(8) RowStatistics {
  float level;  // The log-sum-exp in the units of Softmax, or +inf where it is of no use.
  float delta;  // The dot product of out and grad_out.
};

// Where the parts of a query's keys have left their sums.
struct alignas(16) Parts {
  int64_t first;  // In Schedule::partials. The others are in the next slots.
  int count;
};

struct TileShape {
  int warps;
  int strips;   // Of 16 rows, for each warp.
  int columns;  // In a streamed tile.
  int stages;   // Streamed tiles that shared memory holds.
  // Elements of a head that a tile holds, in whole panels.
  int key_width;
  int value_width;
  int least_blocks;  // That a multiprocessor's registers must hold.

  NG_PORTABLE constexpr int threads() const { return 32 * warps; }
  NG_PORTABLE constexpr int rows() const { return kStripRows * strips * warps; }
};

// Blocks form a table of lanes by slots. A lane is a head, and a sequence too if all sequences have the same
// slots. A slot is a tile of rows, or with kSplit a part of its keys.
struct Schedule {
  // So many neighbouring query heads take turns in the rows of a tile, and count as one in `heads`. They
  // share each tile of keys, and under a causal mask the diagonal is narrower by as much.
  Divisor fold;
  int heads;
  int lanes;
  int slots;
  int section;  // So many lanes, whose streamed tiles fit in the L2 cache, run through their slots together.
  int slices;
  Divisor page_size;

  // Each tile's keys are split into `splits` parts. If `shares` is not 0, the lengths on the device decide:
  // a part is about 1 / shares of a lane's work, and has at least `least_keys`.
  int splits;
  int shares;
  int least_keys;
  int partial_rows;
  int partial_width;
  float* partials;  // [slots, lanes, partial_rows, partial_width]: a RowTotals, then the row's weighted sums.
  Parts* parts;     // Laid out like log_sum_exp.

  RowStatistics* statistics;  // Laid out like log_sum_exp.
  float* bias_sums;           // At sum_index() in attention_schedule.cuh.
};

// What a query has gathered from some keys.
struct alignas(16) RowTotals {
  float reference;  // Weights are exp(score - reference). It is -inf before the first key.
  float sum;
  float highest;  // The largest score.
};
inline constexpr int kTotalsWidth = sizeof(RowTotals) / sizeof(float);

// The shape of the bias.
struct BiasShape {
  int sequences;
  int heads;
  int queries;
  int keys;
};

}  // namespace ng::tiled

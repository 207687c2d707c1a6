// Statistics of a tensor, and of what quantization does to it. They gather on the device over any number of
// calls, in FP64 and in a fixed order.
#ifndef NARROWGAUGE_STATISTICS_H_
#define NARROWGAUGE_STATISTICS_H_

#include "narrowgauge/grouped.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// The entries of a record. NaN reaches the sums, and no minimum or maximum. The minimum of nothing is
// infinity, and the maximum of nothing is minus infinity.
enum {
  NG_STAT_TENSORS = 0,   // The calls so far. A record in which this is zero is empty, whatever else it holds.
  NG_STAT_ELEMENTS = 1,  // All of them,
  NG_STAT_ZEROS = 2,     // those that are zero,
  NG_STAT_NONFINITE = 3,  // and those that are infinite or NaN.
  NG_STAT_SUM = 4,
  NG_STAT_SUM_MAGNITUDES = 5,
  NG_STAT_SUM_SQUARES = 6,
  NG_STAT_UNDERFLOWS = 7,     // Elements that are not zero, but whose codes stand for zero.
  NG_STAT_SATURATIONS = 8,    // Other elements, beyond 1 + 2^-20 times what the largest code stands for.
  NG_STAT_SQUARED_ERROR = 9,  // The sum of (x - what its code stands for)^2.
  NG_STAT_MIN = 10,
  NG_STAT_LEAST_MAGNITUDE = 11,  // Of the elements that are not zero.
  NG_STAT_MIN_SCALE = 12,        // Of what a code of 1 stands for, with all of its scales.
  NG_STAT_MAX = 13,
  NG_STAT_MAX_SCALE = 14,
  // The largest, over the blocks, of a block's largest magnitude over its least one that is not zero. That is
  // 1 for a block of zeros.
  NG_STAT_BLOCK_RATIO = 15,
  NG_STATISTICS = 16
};

typedef struct ng_statistics_options {
  size_t struct_size;
  const ng_groups* groups;  // If set, each group of rows has a record, and `codes` are a grouped tensor's.
  const ng_operand* codes;  // If set, what x was quantized to. They may be padded, or wide values.
  int32_t columnwise;       // Flag: they are the codes of [K, M].
  // Flag: they were made with a hadamard_amax. All but the blocks' ratio is then of the transformed values,
  // of which a column has a multiple of 16.
  int32_t hadamard;
  // If not zero, up to 32768 each: the shape of the blocks. Those at the edges of a group may be smaller.
  int64_t block_rows;
  int64_t block_cols;
} ng_statistics_options;

// Joins the statistics of x, which is wide [..., K] with M < 2^31 rows, to `records`. That is contiguous
// float64 [G, NG_STATISTICS], with G = 1 if there are no groups. `options` is optional.
ng_status ng_statistics(const DLTensor* x, const ng_statistics_options* options, const DLTensor* records,
                        ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_STATISTICS_H_

// Statistics of a matrix and of its quantization, gathered on the device over any number of calls.
#pragma once

#include "ops/statistics/statistics_params.h"
#include "ops/statistics/strips.h"

namespace ng::ops {

// So that the elements of a block can be counted in 32 bits.
inline constexpr int64_t kLongestMeasuredBlock = 1 << 15;

struct Measurement {
  Codes codes;  // If present, they are compared with x.
  // If not zero, x is cut into blocks of this shape, of which those at the edges may be smaller.
  int64_t block_rows = 0;
  int64_t block_cols = 0;
};

// Joins the statistics of each group of x, or of all of it if `groups` is empty, to that group's row of
// `records`: contiguous FP64 [groups, kStatistics], which starts as zeros. `op` is the name for messages.
void measure(Program& program, std::string_view op, const Tensor& x, const Groups& groups,
             const Measurement& measurement, const Tensor& records);

// The CPU twin of both kernels.
void measure_cpu(const StatisticsParams& p);

}  // namespace ng::ops

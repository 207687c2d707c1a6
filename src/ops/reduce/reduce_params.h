#pragma once

#include "core/portable.h"

namespace ng {

inline constexpr int kReduceCols = 16;
inline constexpr int kReduceThreads = 1024;
inline constexpr int kFewRows = 32;
inline constexpr int kFewRowsThreads = 256;

struct ReduceParams {
  MatrixRef partials;
  MatrixRef sums;
  int64_t rows;
  int64_t cols;
};

}  // namespace ng

#pragma once

#include "core/math.h"

namespace ng {

inline constexpr int kHyenaFilterThreads = 256;

// The three are contiguous.
struct HyenaFilterParams {
  MatrixRef values;
  MatrixRef factors;  // Absent for -exp(values).
  MatrixRef out;
  int64_t count;
};

}  // namespace ng

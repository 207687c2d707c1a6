#pragma once

#include <functional>

#include "core/portable.h"
#include "runtime/target.h"

namespace ng::ops {

// Contiguous matrices of one shape. The function fills in those of the last two that are present, in FP32.
struct CustomMatrices {
  int64_t rows;
  int64_t cols;
  MatrixRef values;
  MatrixRef rowwise;     // What the values become for a product that sums along their rows,
  MatrixRef columnwise;  // and for one that sums down their columns.
};

// On a GPU, it queues its work on the program's stream.
using CustomQuantizer = std::function<void(const Target& target, const CustomMatrices& matrices)>;

}  // namespace ng::ops

// Codes back to the matrix that they stand for, which is how a format is faked.
#pragma once

#include "ops/statistics/strips.h"

namespace ng::ops {

// Unlike dequantize(), it takes groups, turns columnwise codes back and undoes their Hadamard transform.
// `out` is a wide matrix with any strides, whose rows that belong to no group are left as they are.
void restore(Program& program, std::string_view op, const Codes& codes, const Groups& groups,
             const Tensor& out);

}  // namespace ng::ops

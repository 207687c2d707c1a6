// Matrices of one shape and format that were quantized one by one and lie apart, such as experts' weights
// that are kept quantized. There may be up to kMostListed, and one launch serves them all.
#pragma once

#include <span>

#include "ops/grouped/grouped_tensor.h"

namespace ng::ops {

// The values of checked operands, one matrix after another. Their rows have `cols` elements.
Producer dequantize_listed(Program& program, std::span<const Operand> parts, int64_t cols, DType dtype);

// One orientation of the matrices, [groups.rows / groups.count, cols] each, as grouped products read it.
// Scales are copied, and codes only where those cannot read them as they lie.
GroupedOperand group_listed(Program& program, std::span<const Operand> parts, const Quantizer& quantizer,
                            const Groups& groups, int64_t cols, bool columnwise);

// A new vector of the numbers, which are all present or all absent.
Tensor stack_numbers(Program& program, std::span<const Tensor> numbers);

}  // namespace ng::ops

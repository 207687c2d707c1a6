// quantize() for each group of a matrix, in as many launches as one matrix takes.
//
// A group's codes and scales are those that quantize() gives it alone, apart from the noise of stochastic
// rounding. The quantizer's scale, amax and hadamard_amax are [groups], with any stride, and
// Usage::column_sums is [groups, cols]. Usage::plain may be left unwritten in rows that belong to no group.
// Quantizers written in Python are refused.
#pragma once

#include "ops/grouped/grouped_tensor.h"

namespace ng::ops {

GroupedTensor grouped_quantize(Program& program, const Producer& producer, const Groups& groups,
                               const Quantizer& quantizer, const Usage& usage);

// The same for checked matrices of one shape, such as the experts' weights. Without quantization they are
// converted to `dtype`, or used where they lie if they have it.
GroupedTensor grouped_quantize(Program& program, const PerGroup& matrices, DType dtype,
                               const Quantizer& quantizer, const Usage& usage);

// Fills in `result`, whose codes have contiguous, aligned rows, and the plain values and column sums of
// `usage`.
void grouped_quantize_into(Program& program, const Producer& producer, const Quantizer& quantizer,
                           const GroupedTensor& result, const Usage& usage = {});

}  // namespace ng::ops

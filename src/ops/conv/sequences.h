// Numbers the tokens of packed input, in the one form that the direct convolutions' kernels read.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// Checks the two ways to describe the packing of x, of which at most one is present.
void check_packing(std::string_view op, const Tensor& x, const Tensor& seq_idx, const Tensor& cu_seqlens);

// [batch, length], with aligned rows, or absent if both are. See ConvParams::sequences. Invalid offsets throw
// on the CPU. A GPU, which is not waited for, takes every token for padding.
Tensor number_sequences(Program& program, std::string_view op, const Tensor& x, const Tensor& seq_idx,
                        const Tensor& cu_seqlens);

}  // namespace ng::ops

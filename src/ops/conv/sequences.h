// Numbers the tokens of packed input, in the one form that the direct convolutions' kernels read.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// Checks the two ways to describe the packing of x, of which at most one is present.
void check_packing(std::string_view op, const Tensor& x, const Tensor& seq_idx, const Tensor& cu_seqlens);

// Both are absent without packing.
struct Sequences {
  Tensor numbers;  // [batch, length], with aligned rows. See ConvParams::sequences.
  Tensor refused;  // With offsets or 64-bit ids, for poison_if_refused(). Invalid ones throw on the CPU.
};

Sequences number_sequences(Program& program, std::string_view op, const Tensor& x, const Tensor& seq_idx,
                           const Tensor& cu_seqlens);

}  // namespace ng::ops

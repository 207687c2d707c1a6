// A tensor [batch, length, heads, head size] as the matrix of its tokens, read where it lies.
#pragma once

#include <array>

#include "ops/attention/spans.h"
#include "ops/quantize/producer.h"

namespace ng::ops {

struct TokensOptions {
  Tensor real_rows;  // Optional, from RealRows: the others read as zeros.
  Tensor factor;     // For FP8 codes, their scale_inv.
};

Producer tokens(Program& program, const Tensor& heads, DType dtype, const TokensOptions& options);

// Lets `write` fill such a matrix, and sees that the elements end up in `heads`.
void write_tokens(Program& program, const Tensor& heads, const std::function<void(const Tensor&)>& write);

// Flags for the rows of a side's tensors, pages included. They are found when they are first asked for.
class RealRows {
 public:
  RealRows(Program& program, AttentionPass pass) : program_(program), pass_(std::move(pass)) {}

  // Absent if all rows are real.
  Tensor of(SideOf side);

 private:
  Program& program_;
  AttentionPass pass_;
  std::array<Tensor, 2> flags_;
};

}  // namespace ng::ops

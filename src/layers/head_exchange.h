// The all-to-all in which ranks trade their tokens of all heads for all their tokens of some, and its
// reverse. Tensors are [batch, length, heads, head size].
#pragma once

#include <span>

#include "layers/context.h"
#include "ops/context/shares.h"

namespace ng::layers {

// One tensor, in both forms. `starts` are those of its packed sequences.
struct Traded {
  Tensor by_tokens;
  Tensor by_heads;
  Tensor starts;
};

// Each tensor is packed or unpacked while another travels. The first makes `by_heads`.
void trade_for_heads(Program& program, const Context& context, std::span<Traded> tensors);
void trade_for_tokens(Program& program, const Context& context, std::span<const Traded> tensors);

// From a bias or a mask of the rank's queries, [batch, heads, queries, keys], to that of the heads and the
// queries which the rank has after the trade. It may be absent, and any axis may be 1. If that of the queries
// is, nothing travels, and all ranks must have the same.
Tensor scores_for_heads(Program& program, const Context& context, const Tensor& scores);
// The transpose, for a bias's gradient. Where nothing travels, `by_tokens` gets the rank's term of it.
void scores_for_tokens(Program& program, const Context& context, const Tensor& by_heads,
                       const Tensor& by_tokens);

}  // namespace ng::layers

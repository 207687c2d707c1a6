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

}  // namespace ng::layers

// The one shape that Linear, LayerNormLinear, LayerNormMLP and MultiheadAttention share:
//
//   [norm] -> linear -> [activation or self-attention -> linear] -> [dropout] -> [+ input]
//
// A Transformer layer is two such blocks in one pass.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "layers/linear.h"
#include "layers/self_attention.h"
#include "ops/activation/activation.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"

namespace ng::layers {

struct BlockOptions {
  std::optional<ops::Norm> norm;
  bool return_norm_output = false;  // As a further result of the pass.
  std::vector<LinearOptions> linears;
  std::variant<std::monostate, ops::Activation, SelfAttentionOptions> middle;  // Between two linears.
  ops::Dropout dropout;
  bool residual = false;
};

// The first result is the last block's output.
void plan_blocks(Pass& pass, const Precision& precision, const Tensor& x,
                 const std::vector<BlockOptions>& options);

}  // namespace ng::layers

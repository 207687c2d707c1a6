// The one shape that Linear, LayerNormLinear, LayerNormMLP, MultiheadAttention and a Hyena operator share:
//
//   [norm] -> linear -> [activation, self-attention or Hyena mixer -> linear] -> [dropout] -> [+ input]
//
// A Transformer or Hyena layer is two such blocks in one pass.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "layers/hyena_mixer.h"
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
  // Between two linears.
  std::variant<std::monostate, ops::Activation, SelfAttentionOptions, HyenaMixerOptions> middle;
  ops::Dropout dropout;
  bool residual = false;
};

// The first result is the last block's output. Each block's norm output and mixer state follow, if asked for.
void plan_blocks(Pass& pass, const Precision& precision, const Tensor& x,
                 const std::vector<BlockOptions>& options);

}  // namespace ng::layers

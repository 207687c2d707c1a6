// The one shape that Linear, LayerNormLinear, LayerNormMLP, MultiheadAttention and a Hyena operator share:
//
//   [norm] -> linear -> [activation, attention or Hyena mixer -> linear] -> [dropout] -> [+ input]
//
// A Transformer or Hyena layer is a chain of such blocks in one pass.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "layers/hyena_mixer.h"
#include "layers/linear.h"
#include "layers/multi_head_attention.h"
#include "ops/activation/activation.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"

namespace ng::layers {

struct BlockOptions {
  std::optional<ops::Norm> norm;
  bool return_norm_output = false;   // As a further result of the pass.
  bool gathers_norm_output = false;  // That has all ranks' rows, if the first linear gathers them.
  // Cross-attention has three: of queries, of keys and values, and of the output. With none, the block is its
  // norm alone.
  std::vector<LinearOptions> linears;
  // Before the last linear.
  std::variant<std::monostate, ops::Activation, MultiHeadAttentionOptions, HyenaMixerOptions> middle;
  ops::Dropout dropout;
  bool residual = false;
  bool residual_after_norm = false;  // What is added is the norm's output.
  // It reads the input of the block before, and its residual is that block's output. Both have residuals.
  bool parallel = false;
  int backward_sm_margin = 0;  // The norm's.
  // Around an activation: keep only the input, and compute the norm, the first product and the activation
  // again in the backward pass. Attention has an option of its own.
  bool recompute = false;
};

// The first result is the last block's output. Each block's norm output and mixer state follow, if asked for.
void plan_blocks(Pass& pass, const Precision& precision, const Tensor& x,
                 const std::vector<BlockOptions>& options);

}  // namespace ng::layers

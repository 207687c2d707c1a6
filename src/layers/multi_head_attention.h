// The stage between an attention block's products: projections in, RoPE, QK norms and attention, merged heads
// out. Self-attention has one projection. Cross-attention has one of queries, and one of keys and values.
#pragma once

#include <vector>

#include "layers/dot_product_attention.h"
#include "layers/projected_heads.h"

namespace ng::layers {

struct MultiHeadAttentionOptions {
  DotProductAttentionOptions core;
  Tensor encoder_output;  // For cross-attention: what keys and values are projected from.
  ops::Rope rope;         // The angles, how channels pair, and whether heads are grouped.
  ops::QkNorm norm;
};

class MultiHeadAttention {
 public:
  explicit MultiHeadAttention(const MultiHeadAttentionOptions& options);

  // Checks the axes of the block's input, and those of the encoder's output against them.
  void check_input(const Pass& pass, const Dims& shape) const;
  const Tensor& encoder_output() const { return encoder_output_; }

  // A tensor with the layout's axes and then channels, and whether a gradient has to reach it.
  struct Projection {
    Tensor tensor;
    bool wants_gradient = false;
  };
  // For the product of the first projection, as Linear::Extras::pending.
  ops::PendingProduct* offer_to_multiply() {
    return fuses_fp8() ? nullptr : projections_.front().offer_to_multiply();
  }
  // Under fp8_mha, takes up the offer of the product that follows, if it makes one.
  std::optional<QuantizerTarget> codes_for(Pass& pass, const Linear& next, int64_t tokens) const;
  // If it is to write `codes`, the result only has their shape.
  ops::Producer forward(Pass& pass, const std::vector<Projection>& projections,
                        const std::optional<QuantizerTarget>& codes);
  // Whether backward() needs repeat() before it, which also gives the output again.
  bool recomputes() const { return core_.options().recompute; }
  DotProductAttention::Repeated repeat(Pass& pass, bool columnwise) { return core_.repeat(pass, columnwise); }
  // The gradient of each projection. Attention writes those of its heads into one packed tensor, which RoPE's
  // gradient reads as it is quantized.
  std::vector<ops::Producer> backward(Pass& pass, const Tensor& grad_out,
                                      std::span<const ops::ScaleState> states) const;

  // Known after forward().
  bool differentiates() const { return core_.differentiates(); }

 private:
  bool fuses_fp8() const;

  Layout layout_;
  Tensor encoder_output_;
  std::vector<ProjectedHeads> projections_;
  DotProductAttention core_;
};

}  // namespace ng::layers

// The stage between an attention block's two products: packed QKV in, RoPE and attention, merged heads out.
#pragma once

#include "layers/pass.h"
#include "ops/attention/attention.h"
#include "ops/rope/rope.h"

namespace ng::layers {

struct SelfAttentionOptions {
  int64_t heads = 0;
  int64_t head_size = 0;
  ops::Rope rope;            // Also says how QKV is packed, with or without angles.
  ops::Attention attention;  // Without its query, key and value.
};

class SelfAttention {
 public:
  explicit SelfAttention(SelfAttentionOptions options) : options_(std::move(options)) {}

  // `qkv` is [length, batch, channels] or [batch, length, channels].
  ops::Producer forward(Pass& pass, const Tensor& qkv, bool differentiates);
  // Attention writes its three gradients into one packed tensor, which RoPE's gradient reads as it is
  // quantized.
  ops::Producer backward(Pass& pass, const Tensor& grad_out) const;

 private:
  bool moves_heads() const;
  // [batch, length, heads, head size] from a tensor in the layer's order.
  Tensor batch_first(const Tensor& heads) const;
  ops::AttentionGradients split(const Tensor& packed) const;

  SelfAttentionOptions options_;
  Dims packed_shape_;
  Tensor out_;
  Tensor log_sum_exp_;
};

// Angles are constants: says so if one wants a gradient.
void refuse_angle_gradients(const Pass& pass, const ops::Rope& rope);

}  // namespace ng::layers

#pragma once

#include "ops/attention/attention.h"

namespace ng::ops {

void check_attention(std::string_view op, const Attention& attention);

// These include the first.
void check_attention_forward(std::string_view op, const Attention& attention,
                             const AttentionResults& results);
void check_attention_backward(std::string_view op, const Attention& attention,
                              const AttentionResults& results, const Tensor& grad_out,
                              const AttentionGradients& gradients);

}  // namespace ng::ops

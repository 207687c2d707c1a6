// Attention on FP8 operands, with every option of ops/attention.
//
// Query, key, value and grad_out each have one scale. The result is attention of the values that their codes
// stand for. On FP8 tensor cores, weights and the scores' gradients are rounded to FP8 too, at scales that
// need no state. Elsewhere the codes are widened and take the ordinary back ends. The scales that this op
// gives its inputs are powers of two, which makes that exact.
#pragma once

#include "ops/attention/attention.h"
#include "ops/quantize/quantize.h"

namespace ng::ops {

// A tensor [batch, length, heads, head size], with any strides, in either form or both.
struct Fp8Heads {
  Tensor values;
  // Delayed or current scaling, from the values to the codes. Their dtype gives its format.
  Quantizer quantizer;
  Tensor codes;
  Tensor scale_inv;
  Tensor scale;  // Optional. It is written with the codes.
};

// An input always has codes. If it has values too, the codes and scale_inv are first written from those.
// Padding then becomes zeros, and has no part in amax.
struct Fp8Attention {
  Attention options;  // Without its query, key and value.
  Fp8Heads query;
  Fp8Heads key;
  Fp8Heads value;
  DType dtype = DType::kBFloat16;  // Of out's values, and of codes that are widened.
  // Backward takes grad_out's values as they are, and rounds nothing to FP8.
  bool wide_backward = false;
};

// Forward writes each form of `out` that is present. Backward reads the values, or else the codes.
struct Fp8AttentionResults {
  Fp8Heads out;
  Tensor log_sum_exp;
  Tensor max_logit;
};

void fp8_attention(Program& program, std::string_view op, const Fp8Attention& attention,
                   const Fp8AttentionResults& results);

// The gradients of query, key and value share any wide dtype.
void fp8_attention_backward(Program& program, std::string_view op, const Fp8Attention& attention,
                            const Fp8AttentionResults& results, const Fp8Heads& grad_out,
                            const AttentionGradients& gradients);

// "FP8 tensor cores", or the ordinary back end with the reason: "cuDNN on widened codes: there is a bias".
// The last two say whether backward is to give those gradients.
std::string fp8_attention_backend(const Target& target, std::string_view op, const Fp8Attention& attention,
                                  bool backward, bool bias_gradient, bool sink_gradient);

}  // namespace ng::ops

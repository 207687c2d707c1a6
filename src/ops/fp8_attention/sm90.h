// Attention on Hopper's FP8 tensor cores.
#pragma once

#include "ops/attention/attention_pass.h"
#include "ops/quantize/quantize.h"

namespace ng::ops {

// Its query, key, value and grad_out are codes, and `out` may be.
struct Fp8Pass : AttentionPass {
  Tensor query_scale_inv;
  Tensor key_scale_inv;
  Tensor value_scale_inv;
  Tensor grad_out_scale_inv;
  Tensor out_scale_inv;
  // Where forward writes codes: delayed scaling's quantizer, and an optional copy of its scale.
  Quantizer out_quantizer;
  Tensor out_scale;
};

// Why these kernels should not run the pass, or null. Strides have no part in it.
const char* sm90_objection(const Target& target, const Fp8Pass& pass);

// Forward or backward.
void fp8_attention_sm90(Program& program, const Fp8Pass& pass, const Tensor& max_logit);

}  // namespace ng::ops

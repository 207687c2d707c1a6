// Passes of RoPE and of the L2 norm by themselves.
#pragma once

#include "layers/pass.h"
#include "ops/rope/rope.h"

namespace ng::layers {

void plan_rope(Pass& pass, const ops::Rope& rope, const Tensor& x);

// `qkv` is [..., key heads, channels], and `split` says how many of those channels are a group's queries,
// its key and its value. The results are the queries, the keys and the values, each contiguous.
void plan_qkv_rope(Pass& pass, ops::Rope rope, const Tensor& qkv, const Dims& split);

void plan_l2_norm(Pass& pass, float epsilon, const Tensor& x);

}  // namespace ng::layers

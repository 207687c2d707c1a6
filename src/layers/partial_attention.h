// Attention to one part of the keys, for context parallelism. The front end moves the parts between devices,
// and so it connects the two directions itself: neither pass has a follower.
#pragma once

#include "layers/pass.h"
#include "ops/attention/attention.h"

namespace ng::layers {

// Merges the part's results into `total`. `skipped` is as for ops::merge_attention.
void plan_partial_attention(Pass& pass, const ops::Attention& part, const Tensor& skipped,
                            const ops::AttentionResults& total);

// `total` has all parts. The results are this one's share of the gradients of query, key and value, and then
// those of the bias and of the sinks' logits if it has them.
void plan_partial_attention_gradients(Pass& pass, const ops::Attention& part,
                                      const ops::AttentionResults& total, const Tensor& grad_out);

}  // namespace ng::layers

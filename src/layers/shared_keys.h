// Attention of a rank's queries to the keys and values of all ranks. The problem is as in
// ops/context/parts.h.
//
// In the ring's step s, a rank attends to the keys of the one s places before it, while those of the next
// step travel. They come straight from their owner, and their gradients go straight back. So only the rows
// that are seen need travel, a window skips whole steps, and no sum is rounded on its way.
#pragma once

#include "layers/attender.h"
#include "layers/context.h"

namespace ng::layers {

// Returns one of the problems that the kernels get. The results have log_sum_exp, and any max_logit is FP32.
ops::Attention attend_across(Program& program, const Context& context, const Attender& attender,
                             const ops::Attention& problem, const ops::AttentionResults& results);

// Keys and values travel again. The gradients of the bias and the sinks are this rank's terms.
void attend_across_backward(Program& program, const Context& context, const Attender& attender,
                            const ops::Attention& problem, const ops::AttentionResults& results,
                            const Tensor& grad_out, const ops::AttentionGradients& gradients);

}  // namespace ng::layers

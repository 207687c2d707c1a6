// What the parts of attention add up to.
#pragma once

#include "ops/context/shares.h"

namespace ng::ops {

// A new FP32 tensor of zeros.
Tensor empty_total(Program& program, const Dims& shape);
// total += part. They have four axes, and `total` is FP32 with contiguous rows.
void accumulate(Program& program, const Tensor& part, const Tensor& total);

// Fills contiguous FP32 [batch, heads, queries] as for no keys: with -inf, or with the sinks' logits. A
// packed sequence that does not divide into chunks gets NaN.
void start_softmax(Program& program, const Tensor& log_sum_exp, const Tensor& sink_logits = {},
                   const JoinedLayout& layout = {});

}  // namespace ng::ops

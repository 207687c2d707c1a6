// The values that attention has one of for each head. These passes serve every back end.
#pragma once

#include "ops/attention/attention_params.h"
#include "ops/attention/attention_pass.h"

namespace ng::ops {

// FP32 [heads].
Tensor default_alibi_slopes(Program& program, int64_t heads);

// These follow the back end, with its arguments. They reduce over real queries, in a fixed order.
void reduce_max_logit(Program& program, const Arguments<AttentionParams>& args, const Tensor& max_logit);
void reduce_sink_gradient(Program& program, const AttentionPass& pass,
                          const Arguments<AttentionParams>& args);

}  // namespace ng::ops

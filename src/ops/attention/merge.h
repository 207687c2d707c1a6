// Joins the results of attention to different keys, as context parallelism needs.
#pragma once

#include "ops/attention/attention.h"

namespace ng::ops {

// `total` becomes the result of attention to the keys of both. For no keys it is zeros and -inf, or the
// sinks' logits. Its `out` may have any wide dtype. A query is left as it is where the part's log_sum_exp is
// -inf, or `skipped` is set. That is optional, bool or bytes [batch, length].
void merge_attention(Program& program, std::string_view op, const AttentionResults& part,
                     const Tensor& skipped, const AttentionResults& total);

}  // namespace ng::ops

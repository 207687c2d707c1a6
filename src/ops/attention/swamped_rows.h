// Additive masks hide a key with a finite bias, such as -1e9 or a dtype's lowest value. Where one hides all
// of a query's keys, FP32 holds neither the scores nor their log_sum_exp, from which backward would derive
// wrong probabilities. Such a row is swamped, and counts as one that sees no key.
#pragma once

#include "ops/attention/attention_pass.h"

namespace ng::ops {

// Follows the back end of a forward pass that has `log_sum_exp`. Zeroes the swamped rows of `out`, and raises
// their `log_sum_exp` to 0, so that backward finds no probability in them. That of a part becomes -inf,
// so that it has no weight among the others.
void clear_swamped_rows(Program& program, const AttentionPass& pass);

}  // namespace ng::ops

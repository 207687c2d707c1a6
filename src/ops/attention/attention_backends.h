#pragma once

#include "ops/attention/attention.h"
#include "ops/attention/attention_params.h"

namespace ng::ops {

void attention_cpu(const AttentionParams& p);
void attention_backward_cpu(const AttentionParams& p);

}  // namespace ng::ops

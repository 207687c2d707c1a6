#pragma once

#include "ops/activation/activation.h"

namespace ng::ops {

void activate_cpu(const ActivationParams& p, const Run& run);
void activate_backward_cpu(const ActivationParams& p, const Run& run);

}  // namespace ng::ops

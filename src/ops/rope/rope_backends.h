#pragma once

#include "ops/quantize/producer.h"
#include "ops/rope/rope_params.h"

namespace ng::ops {

void rotate_cpu(const RopeParams& p, const Run& run);

}  // namespace ng::ops

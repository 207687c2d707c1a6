// y = factor * x + addend. Without the addend, it is also its own gradient.
#pragma once

#include <string_view>

#include "ops/quantize/producer.h"

namespace ng::ops {

// `op` is the name for messages. Adding -0 changes no bit.
Producer scale(Program& program, std::string_view op, const Tensor& x, float factor, float addend = -0.0F);

}  // namespace ng::ops

// y = factor * x, which is also its own gradient.
#pragma once

#include <string_view>

#include "ops/quantize/producer.h"

namespace ng::ops {

// `op` is the name for messages.
Producer scale(Program& program, std::string_view op, const Tensor& x, float factor);

}  // namespace ng::ops

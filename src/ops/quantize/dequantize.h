// FP8 back to high precision.
#pragma once

#include <string_view>

#include "ops/quantize/operand.h"

namespace ng::ops {

// x.data * x.scale_inv, as values of `dtype`. The data may have any rank and strides. `op` is the name for
// messages.
Producer dequantize(Program& program, std::string_view op, const Operand& x, DType dtype);

}  // namespace ng::ops

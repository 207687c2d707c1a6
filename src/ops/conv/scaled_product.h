// A product of FP16 signals that stays FP16 and loses no range. For GPUs only.
#pragma once

#include "runtime/program.h"

namespace ng::ops {

// Replaces `a` by a * b, with each row scaled. Returns the rows' largest finite products, as FP32
// [batch, channels]: a row's factor is that of Scale<f16>(its peak).
Tensor scaled_product(Program& program, const Tensor& a, const Tensor& b);

}  // namespace ng::ops

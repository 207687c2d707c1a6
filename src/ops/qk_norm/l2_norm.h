// y = x / sqrt(sum(x^2) + epsilon) over the last axis, of any length.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// The tensors have one shape and type, and any strides. `op` is the name for messages.
void l2_normalize(Program& program, std::string_view op, float epsilon, const Tensor& x, const Tensor& y);
void l2_normalize_backward(Program& program, std::string_view op, float epsilon, const Tensor& x,
                           const Tensor& grad_y, const Tensor& grad_x);

}  // namespace ng::ops

// The mixer as a chain of plain convolutions and products, for filters wider than its kernel holds.
#pragma once

#include "ops/conv/b2b.h"

namespace ng::ops {

void staged_b2b(Program& program, std::string_view op, const B2bConv& problem, const Tensor& y);
void staged_b2b_backward(Program& program, std::string_view op, const B2bConv& problem, const Tensor& grad_y,
                         const B2bConv& gradients);

}  // namespace ng::ops

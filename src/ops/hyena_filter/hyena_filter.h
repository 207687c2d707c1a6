// From a Hyena mixer's parameters to the filter that it convolves with, and back for their gradients.
//
// Both ops take matrices of one shape, of any wide types and strides, and return a new one.
#pragma once

#include "runtime/program.h"

namespace ng::ops {

// values * factors, elementwise: a filter under its decay, and the gradient of either op.
Tensor modulate(Program& program, const Tensor& values, const Tensor& factors, DType dtype);
// -exp(log_rates), in FP32: the logarithms of poles that cannot leave (0, 1).
Tensor stable_log_poles(Program& program, const Tensor& log_rates);

}  // namespace ng::ops

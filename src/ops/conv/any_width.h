// A causal convolution by whichever of the direct kernels and the FFT is faster. It takes the arguments of
// causal_conv1d(), without a bias, an activation or packing.
#pragma once

#include "ops/conv/conv.h"

namespace ng::ops {

void causal_conv(Program& program, std::string_view op, const Conv& problem, const Tensor& y,
                 const Tensor& final_state = {});
void causal_conv_backward(Program& program, std::string_view op, const Conv& problem, const Tensor& grad_y,
                          const Tensor& grad_final_state, const ConvGradients& gradients);

}  // namespace ng::ops

#pragma once

#include <initializer_list>

#include "ops/softmax/softmax.h"
#include "ops/softmax/softmax_params.h"

namespace ng::ops {

void softmax_cpu(const SoftmaxParams& p);
void softmax_backward_cpu(const SoftmaxParams& p);

// `matrices` are all that the kernel reads and writes, and `mask` has the four axes of x.
Launch softmax_launch(std::initializer_list<Tensor> matrices, const Tensor& mask);
Launch softmax_backward_launch(std::initializer_list<Tensor> matrices);

}  // namespace ng::ops

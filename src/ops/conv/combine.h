// Elementwise arithmetic on signals, for the rare cases that no fused kernel covers.
#pragma once

#include "runtime/program.h"

namespace ng::ops {

// result = a * b + c. All have one type and shape, and any strides. b and c are optional, and the result may
// be any of the three.
void combine(Program& program, const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& result);

// The backward pass of copy_tail(): adds to the gradients of `before` and `x`. Each of the three is optional.
void add_tail_gradient(Program& program, const Tensor& grad_after, int64_t length, const Tensor& grad_before,
                       const Tensor& grad_x);

// `before` followed by `x` along time, as a temporary; or x itself, if there is nothing before.
Tensor joined(Program& program, const Tensor& before, const Tensor& x);
// The reverse. Each of the two destinations is optional.
void split(Program& program, const Tensor& both, const Tensor& before, const Tensor& x);

}  // namespace ng::ops

// Layouts of signals, which are [batch, channels, length], and their states: the samples that came before.
#pragma once

#include <vector>

#include "runtime/program.h"

namespace ng::ops {

// A temporary whose axes lie in memory in the order of those of `model`, which has the same rank. It can be
// a pass's result, so that results and gradients keep the layout of the input.
Tensor laid_out_like(Program& program, const Tensor& model, const Dims& shape);

// Matrices with any strides that together hold each element of a signal, or of a matrix, once. For the usual
// layouts there is only one.
std::vector<Tensor> matrices_of(const Tensor& signal);

// Copies the last samples of `before` followed by `x` to `after`, whose length says how many. Zeros stand
// for an absent `before`, which otherwise has the shape of `after`.
void copy_tail(Program& program, const Tensor& before, const Tensor& x, const Tensor& after);

}  // namespace ng::ops

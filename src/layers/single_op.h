// Passes of one op and its gradient, for the modules and functions that have no linear stage.
#pragma once

#include "layers/pass.h"
#include "ops/dropout/dropout.h"
#include "ops/loss/cross_entropy.h"
#include "ops/quantize/quantize.h"

namespace ng::layers {

void plan_cross_entropy(Pass& pass, const ops::CrossEntropy& problem);

// The result has the type of x.
void plan_bias_dropout_add(Pass& pass, const Tensor& x, const Tensor& bias, ops::Dropout dropout,
                           const Tensor& residual);

// The results are the rowwise codes, the columnwise codes and the scale's reciprocal. There is no gradient.
void plan_quantize(Pass& pass, const ops::Quantizer& quantizer, const Tensor& x);

}  // namespace ng::layers

// Passes of one op and its gradient, for the modules and functions that have no linear stage.
#pragma once

#include "layers/pass.h"
#include "ops/dropout/dropout.h"
#include "ops/loss/cross_entropy.h"
#include "ops/norm/norm.h"
#include "ops/quantize/quantize.h"

namespace ng::layers {

// Normalizes over as many trailing axes as gamma has. The result has type `dtype`.
void plan_norm(Pass& pass, DType dtype, const ops::Norm& norm, int backward_sm_margin, const Tensor& x);

void plan_cross_entropy(Pass& pass, const ops::CrossEntropy& problem);

// The result has the type of x.
void plan_bias_dropout_add(Pass& pass, const Tensor& x, const Tensor& bias, const ops::Dropout& dropout,
                           const Tensor& residual);

// The results are the rowwise codes, the columnwise codes and the scale's reciprocal. There is no gradient.
void plan_quantize(Pass& pass, const ops::Quantizer& quantizer, const Tensor& x);

}  // namespace ng::layers

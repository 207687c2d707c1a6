#pragma once

#include "layers/pass.h"
#include "ops/softmax/softmax.h"

namespace ng::layers {

void plan_softmax(Pass& pass, const ops::Softmax& problem, const Tensor& x);

}  // namespace ng::layers

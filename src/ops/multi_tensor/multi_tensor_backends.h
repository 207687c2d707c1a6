#pragma once

#include "ops/multi_tensor/multi_tensor_params.h"

namespace ng::ops {

void scale_tensors_cpu(const ListScaleParams& p);
void cast_tensors_cpu(const ListCastParams& p);
void sum_squares_cpu(const ListSquaresParams& p);
void finish_norms_cpu(const ListNormParams& p);

}  // namespace ng::ops

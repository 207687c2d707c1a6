#pragma once

#include "core/portable.h"

namespace ng {

// The factors of a product of widened FP8 operands, which cuBLASLt must read from device memory.
struct GemmFactorParams {
  const float* a_scale_inv;
  const float* b_scale_inv;
  float beta;
  float* alpha_out;
  float* beta_out;
};

}  // namespace ng

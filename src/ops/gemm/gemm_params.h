#pragma once

#include "ops/quantize/dequantize_params.h"

namespace ng {

// cuBLASLt must read a product's factors from device memory.
struct GemmFactorParams {
  TensorFactor a;
  TensorFactor b;
  float beta;
  float* alpha_out;
  float* beta_out;
};

}  // namespace ng

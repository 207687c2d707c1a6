#pragma once

#include "core/portable.h"

namespace ng {

struct NormParams {
  int64_t rows;
  int64_t cols;
  MatrixRef x;
  MatrixRef gamma;
  MatrixRef beta;
  float gamma_offset;
  float epsilon;
  float* mean;  // Null for RMSNorm.
  float* inverse_deviation;

  // Forward, both optional.
  MatrixRef y;
  float* amax;

  // Backward. Each row of the partial sums covers its own share of the rows of x.
  MatrixRef grad_y;
  MatrixRef grad_residual;
  MatrixRef grad_x;
  int64_t partial_rows;
  float* gamma_partials;
  float* beta_partials;  // Null for RMSNorm.
};

}  // namespace ng

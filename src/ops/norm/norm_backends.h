#pragma once

#include "ops/norm/norm.h"
#include "ops/norm/norm_params.h"

namespace ng::ops {

// What the choice of a CUDA kernel depends on, beyond the parameters.
struct NormShape {
  bool rms;
  bool has_beta;
  bool has_y;
  bool has_amax;
  bool has_residual;
  bool aligned;  // Every matrix has aligned rows.
  int sm_margin;
};

void norm_rows_cpu(const NormParams& p);
void norm_apply_cpu(const NormParams& p, const Run& run);
void norm_backward_cpu(const NormParams& p);
int64_t norm_partial_rows_cpu(int64_t rows);

Launch norm_rows_launch(const Target& target, const NormParams& p, const NormShape& shape);
// Also sets p.partial_rows.
Launch norm_backward_launch(const Target& target, NormParams& p, const NormShape& shape);

}  // namespace ng::ops

#pragma once

#include "ops/qk_norm/qk_norm.h"
#include "ops/qk_norm/qk_norm_params.h"

namespace ng::ops {

void normalize_heads_cpu(const RopeParams& rope, const QkNormParams& p);
void normalize_heads_backward_cpu(const RopeParams& rope, const QkNormParams& p);
int normalize_heads_partial_rows_cpu(int64_t tokens);

// What the choice of a CUDA kernel depends on, beyond the parameters.
struct HeadShape {
  DType dtype;
  Tensor gamma;  // Any of the parameters, for their type.
  bool aligned;  // Every matrix has aligned rows.
  bool backward;
};

// Also sets p.bundles, p.task_ends and p.partial_rows.
Launch normalize_heads_launch(const Target& target, const RopeParams& rope, QkNormParams& p,
                              const HeadShape& shape);

}  // namespace ng::ops

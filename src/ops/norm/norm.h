// LayerNorm and RMSNorm over the last axis, computed in FP32 and rounded once.
#pragma once

#include <string_view>

#include "ops/quantize/producer.h"

namespace ng::ops {

struct Norm {
  bool rms = false;
  Tensor gamma;  // [cols], of any high-precision type.
  Tensor beta;   // Optional, of gamma's type. RMSNorm has none.
  float epsilon = 1e-5F;
  bool zero_centered = false;  // The factor is center + gamma.
  bool rounds_factor = false;  // That sum is rounded to gamma's type.
  float center = 1;
  int sm_margin = 0;  // Multiprocessors that the grids leave out of account.
};

// Contiguous FP32 [rows]. RMSNorm has no mean.
struct NormStatistics {
  Tensor mean;
  Tensor inverse_deviation;

  static NormStatistics allocate(Program& program, const Norm& norm, int64_t rows);
};

// Absent gradients are skipped.
struct NormGradients {
  Tensor x;
  Tensor gamma;
  Tensor beta;
};

// Writing the producer also writes the statistics. `op` is the name for messages.
Producer normalize(Program& program, std::string_view op, const Norm& norm, const Tensor& x,
                   const NormStatistics& statistics);

// `grad_residual`, if present, is added to the gradient of x. Reads neither beta nor epsilon.
void normalize_backward(Program& program, std::string_view op, const Norm& norm, const Tensor& x,
                        const NormStatistics& statistics, const Tensor& grad_y, const Tensor& grad_residual,
                        const NormGradients& gradients);

}  // namespace ng::ops

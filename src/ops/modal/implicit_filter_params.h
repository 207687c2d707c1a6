#pragma once

#include "ops/modal/modes_params.h"

namespace ng {

// A task is a span of one channel's samples. It cuts them into steps, so that a sample's power of a pole is
// the product of the power at its step and that at its place in the step.
inline constexpr int kFilterStep = 128;
inline constexpr int kFilterSteps = 16;
inline constexpr int kFilterSpan = kFilterStep * kFilterSteps;

struct ImplicitFilterParams {
  ConvExtent extent;  // Of one batch row.
  ModesRef modes;
  MatrixRef h;  // Or its gradient.
  ModePartialsRef grad_modes;

  NG_PORTABLE int64_t tasks() const { return int64_t{extent.channels.value} * extent.spans.value; }
};

}  // namespace ng

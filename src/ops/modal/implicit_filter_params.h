#pragma once

#include "ops/modal/modes_params.h"

namespace ng {

// A task is a span of one channel's samples. It cuts them into steps, so that a sample's power of a pole is
// the product of the power at its step and that at its place in the step.
inline constexpr int kFilterStep = 128;
inline constexpr int kFilterSteps = 16;
inline constexpr int kFilterSpan = kFilterStep * kFilterSteps;

struct ImplicitFilterParams {
  int64_t channels;
  int64_t length;
  ModesRef modes;
  MatrixRef h;  // Or its gradient.
  // Backward: [spans, channels, modes].
  void* log_pole_shares;
  void* residue_shares;

  NG_PORTABLE int64_t spans() const { return ceil_div(length, kFilterSpan); }
};

}  // namespace ng

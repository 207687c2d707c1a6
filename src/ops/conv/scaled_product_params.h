#pragma once

#include "ops/conv/conv_params.h"

namespace ng {

inline constexpr int kScaledProductThreads = 256;
inline constexpr int kScaledProductSamples = 32;  // To a thread.

struct ScaledProductParams {
  SignalRef a;
  SignalRef b;
  float* peaks;
  int64_t channels;
  int64_t length;
  int64_t rows;
};

}  // namespace ng

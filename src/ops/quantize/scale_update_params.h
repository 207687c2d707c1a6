#pragma once

#include "ops/quantize/quantize_params.h"

namespace ng {

inline constexpr int kScaleUpdateThreads = 256;

// The states travel in the launch's parameters, so there is no table to keep in step on the device.
template <int kCapacity>
struct ScaleUpdateParams {
  struct State {
    float* scale;
    float* history;
    int length;
    int slots;
  };

  float target;
  bool most_recent;
  int count;
  int most_slots;
  State states[kCapacity];
};

}  // namespace ng

// What the descriptions of direct, FFT and modal convolutions have in common.
#pragma once

#include "bindings/spec.h"
#include "ops/conv/filter.h"

namespace ng::bindings {

inline ops::TapOrder read_order(const Spec& spec) {
  return spec.flag("correlation") ? ops::TapOrder::kCorrelation : ops::TapOrder::kFir;
}

}  // namespace ng::bindings

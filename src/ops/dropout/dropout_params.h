#pragma once

#include "core/philox.h"

namespace ng {

// One Philox call serves this many neighbouring columns.
inline constexpr int kDrawsPerCall = 8;

struct DropoutParams {
  MatrixRef x;
  MatrixRef bias;
  MatrixRef residual;
  const int64_t* random_state;  // Null without dropout.
  int64_t calls_per_row;
  DropRate rate;
};

NG_PORTABLE RandomBits draws_at(const DropoutParams& p, int64_t row, int64_t col) {
  return philox(p.random_state, row * p.calls_per_row + col / kDrawsPerCall);
}

NG_PORTABLE float drop(const DropRate& rate, uint32_t draw, float value) {
  return draw < rate.threshold ? 0.0F : value * rate.keep_scale;
}

}  // namespace ng

#pragma once

#include "core/math.h"

namespace ng {

enum class Curve : uint8_t { kGelu, kQuickGelu, kRelu, kSquaredRelu, kSilu, kClampedSilu };

struct ActivationParams {
  MatrixRef x;
  MatrixRef grad_y;
  int64_t cols;  // Of y.
  Curve curve;
  bool gated;
  float limit;
  float alpha;
};

// A function's value and its derivative. The compiler drops whichever is not used.
struct Slope {
  float value;
  float derivative;
};

// x * sigmoid(z), where z is a function of x with derivative dz.
NG_PORTABLE Slope swish(float x, float z, float dz) {
  const float s = sigmoid(z);
  return {x * s, s + x * s * (1.0F - s) * dz};
}

// Comparisons are written so that NaN passes through.
template <Curve kCurve>
NG_PORTABLE Slope curve_at(const ActivationParams& p, float x) {
  if constexpr (kCurve == Curve::kGelu) {
    // The tanh form, since (1 + tanh(u)) / 2 = sigmoid(2u).
    constexpr float kLinear = 2 * 0.79788456F;
    constexpr float kCubic = 2 * 0.03567741F;
    return swish(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  } else if constexpr (kCurve == Curve::kQuickGelu) {
    return swish(x, 1.702F * x, 1.702F);
  } else if constexpr (kCurve == Curve::kSilu) {
    return swish(x, x, 1.0F);
  } else if constexpr (kCurve == Curve::kClampedSilu) {
    const float clamped = x > p.limit ? p.limit : x;
    const Slope y = swish(clamped, p.alpha * clamped, p.alpha);
    return {y.value, x > p.limit ? 0.0F : y.derivative};
  } else {
    const float positive = x <= 0.0F ? 0.0F : x;
    if constexpr (kCurve == Curve::kSquaredRelu) return {positive * positive, 2 * positive};
    return {positive, x > 0.0F ? 1.0F : 0.0F};
  }
}

// What multiplies a gated curve.
template <Curve kCurve>
NG_PORTABLE Slope gate_at(const ActivationParams& p, float x) {
  if constexpr (kCurve == Curve::kClampedSilu) {
    const float below = x > p.limit ? p.limit : x;
    const float clamped = below < -p.limit ? -p.limit : below;
    return {clamped + 1.0F, clamped == x ? 1.0F : 0.0F};
  } else {
    return {x, 1.0F};
  }
}

}  // namespace ng

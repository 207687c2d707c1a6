#pragma once

#include <numbers>

#include "ops/rope/rope.h"
#include "ops/rope/rope_params.h"

namespace ng::ops {

// The checked arguments, for any kernel that rotates. `args->x` is left for it to bind.
struct RopePlan {
  Arguments<RopeParams> args;
  bool aligned_angles = false;
};

// `x` only lends its shape, and `name` is for messages.
RopePlan plan_rope(Program& program, std::string_view op, const Rope& rope, const char* name,
                   const Tensor& x);

// A row for each token of x, which has heads and channels last.
Tensor as_tokens(Program& program, const Tensor& x);

// sin(angle + phase * pi), within 2e-7. The reduction is in FP64, since angles grow with the position.
inline float sine(float angle, double phase) {
  const double half_turns = angle * std::numbers::inv_pi + phase;
  const double shifted = half_turns + 0x1.8p52;
  const auto r = static_cast<float>((half_turns - (shifted - 0x1.8p52)) * std::numbers::pi);
  float series = -1.0F / 39916800.0F;
  for (const float term : {1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6})
    series = series * r * r + term;
  const auto odd = static_cast<uint32_t>(std::bit_cast<uint64_t>(shifted)) << 31;
  return float_of(bits_of(r + series * r * r * r) ^ odd);
}

void rotate_cpu(const RopeParams& p, const Run& run);

}  // namespace ng::ops

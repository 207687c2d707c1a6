// Activations over the last axis. A gated one splits it into halves [a, b] and yields f(a) * b.
#pragma once

#include <string_view>

#include "ops/activation/activation_params.h"
#include "ops/quantize/producer.h"

namespace ng::ops {

struct Activation {
  Curve curve = Curve::kGelu;
  bool gated = false;
  float limit = 7.0F;    // kClampedSilu only.
  float alpha = 1.702F;  // kClampedSilu only.

  // By the names that the front ends use: "gelu", "swiglu" and so on.
  static Activation named(std::string_view op, std::string_view name);
};

// `op` is the name for messages.
Producer activate(Program& program, std::string_view op, const Activation& activation, const Tensor& x);
// The gradient of x.
Producer activate_backward(Program& program, std::string_view op, const Activation& activation,
                           const Tensor& x, const Tensor& grad_y);

}  // namespace ng::ops

// Writes a modal filter out: h[d, t] = sum over s of residues[d, s] * exp(log_poles[d, s] * t).
#pragma once

#include <string_view>

#include "ops/modal/modes.h"

namespace ng::ops {

// h is [channels, length], of any real type. The modes have a row for each channel.
void implicit_filter(Program& program, std::string_view op, const Modes& modes, const Tensor& h);

void implicit_filter_backward(Program& program, std::string_view op, const Modes& modes, const Tensor& grad_h,
                              const Modes& gradients);

}  // namespace ng::ops

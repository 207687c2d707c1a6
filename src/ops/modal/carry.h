// The modes are linear in their past. So stretches of a sequence can each be scanned from zero, side by side,
// and be joined afterwards:
//
//   modes after a stretch = pole ^ its length * modes before it + what it adds
//
// Their gradient obeys the same rule, with the stretches in reverse.
#pragma once

#include "runtime/program.h"

namespace ng::ops {

struct Stretches {
  Tensor added;  // [stretches, batch, channels, modes], with any strides.
  int64_t length;
  int64_t last_length = length;
};

// The states are [batch, channels, modes], and may be one tensor. An absent `before` is zero.
void carry_modes(Program& program, const Tensor& log_poles, const Tensor& before, const Stretches& stretches,
                 const Tensor& after);

}  // namespace ng::ops

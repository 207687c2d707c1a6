// Delayed scaling's step: new scales from the histories of amax.
#pragma once

#include <span>
#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// The state of several quantizers, one to a column. Row 0 of the history is what they raise between updates.
struct ScaleState {
  Tensor scale;         // Contiguous FP32 [slots].
  Tensor amax_history;  // Contiguous FP32 [length, slots].
};

struct ScaleUpdate {
  DType format = DType::kE4M3;
  float margin = 0;          // Scales take amax to the format's largest value over 2^margin.
  bool most_recent = false;  // amax is row 0, and not the largest in the history.
};

// For each slot whose row 0 is not zero: sets the scale, unless amax is infinite; moves rows 2 and up one row
// down, and row 0 to the end; and zeroes row 0. One launch serves a thousand states. `op` is the name for
// messages.
void update_scales(Program& program, std::string_view op, const ScaleUpdate& update,
                   std::span<const ScaleState> states);

}  // namespace ng::ops

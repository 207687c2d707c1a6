// Delayed scaling's cast over lists of tensors, in one launch for every 256 that agree in types.
#pragma once

#include <span>
#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// The last three are one FP32 number each.
struct ListedCast {
  Tensor values;
  Tensor codes;  // FP8, with as many elements.
  Tensor scale;
  Tensor amax;
  Tensor scale_inv;
};

// codes = values * scale, which saturates. Raises each amax to max |values|, and writes 1 / scale. An empty
// tensor's numbers stay as they are.
void cast_tensors(Program& program, std::string_view op, std::span<const ListedCast> casts);

}  // namespace ng::ops

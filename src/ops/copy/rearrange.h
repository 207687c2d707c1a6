// Moves a signal between [batch, channels, length], which convolutions take, and [length, batch, channels].
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// A view of x in the other order.
Tensor rearranged(std::string_view op, const Tensor& x, bool bhl_to_lbh);

// Copies that view to y. x may be of any type.
void rearrange(Program& program, std::string_view op, const Tensor& x, bool bhl_to_lbh, const Tensor& y);

}  // namespace ng::ops

// Passes of the direct convolutions. Filters come in the caller's tap order. Results, and the input's
// gradient, have the layout of x. With `return_state`, the final state is a second result.
#pragma once

#include "layers/pass.h"
#include "ops/conv/b2b.h"
#include "ops/conv/conv.h"
#include "ops/conv/filter.h"
#include "ops/conv/update.h"

namespace ng::layers {

// With `any_width`, the op is causal_conv() and not causal_conv1d().
void plan_conv(Pass& pass, ops::Conv conv, ops::TapOrder order, bool any_width, bool return_state);
void plan_b2b_conv(Pass& pass, ops::B2bConv conv, ops::TapOrder order, bool return_state);
// There is no gradient.
void plan_conv_update(Pass& pass, ops::ConvUpdate update, ops::TapOrder order);

}  // namespace ng::layers

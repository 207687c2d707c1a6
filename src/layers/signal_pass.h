// What the passes on signals share.
#pragma once

#include <vector>

#include "layers/pass.h"

namespace ng::layers {

// Room for the pass's next result, with the type and the layout of x.
Tensor new_result(Pass& pass, const Tensor& x, const Dims& shape);
// Pass::new_gradient, with the layout of the signal.
Tensor new_signal_gradient(Pass& pass, const Tensor& signal);
// Keeps the arguments for backward, and says so, if any of them wants a gradient.
bool keep_for_backward(Pass& pass, const std::vector<Tensor>& arguments);

}  // namespace ng::layers

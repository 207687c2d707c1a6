#pragma once

#include "layers/pass.h"

namespace ng::layers {

void plan_rearrange(Pass& pass, const Tensor& x, bool bhl_to_lbh);

}  // namespace ng::layers

#pragma once

#include "ops/modal/implicit_filter_params.h"

namespace ng::ops {

void implicit_filter_cpu(const ImplicitFilterParams& p);
void implicit_filter_backward_cpu(const ImplicitFilterParams& p);

}  // namespace ng::ops

#pragma once

#include "ops/router/router.h"
#include "ops/router/router_params.h"

namespace ng::ops {

void route_cpu(const RouterParams& p);
void route_backward_cpu(const RouterParams& p);

}  // namespace ng::ops

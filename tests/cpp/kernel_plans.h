#pragma once

#include "runtime/program.h"

namespace ng {

// Plans enough ops to reach every CUDA kernel, and every branch that a template argument chooses.
void plan_every_kernel(Program& program);

}  // namespace ng

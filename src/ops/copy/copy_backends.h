#pragma once

#include "ops/copy/copy_params.h"
#include "runtime/program.h"

namespace ng::ops {

void copy_cpu(const CopyParams& p);
// `aligned` says that both tensors start on a vector boundary.
void copy_cuda(Program& program, const Arguments<CopyParams>& args, bool aligned);

}  // namespace ng::ops

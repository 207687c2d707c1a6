#pragma once

#include "ops/copy/copy_params.h"
#include "runtime/program.h"

namespace ng::ops {

void copy_cpu(const CopyParams& p);
// `aligned` says that both tensors start on a vector boundary.
void copy_cuda(Program& program, const Arguments<CopyParams>& args, bool aligned);

// The same in tiles, where axis 0 is the destination's innermost and axis 1 the source's.
void transpose_cpu(const CopyParams& p);
void transpose_cuda(Program& program, const Arguments<CopyParams>& args, bool aligned);

}  // namespace ng::ops

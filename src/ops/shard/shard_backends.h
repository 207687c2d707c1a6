#pragma once

#include "ops/shard/shard_params.h"
#include "runtime/program.h"

namespace ng::ops {

// `dtype` is that of the shard's values.
void partial_amax_cpu(Program& program, const Arguments<ShardParams>& args, DType dtype, Blocks blocks);
void partial_cast_cpu(Program& program, const Arguments<ShardParams>& args, DType dtype, Blocks blocks);

}  // namespace ng::ops

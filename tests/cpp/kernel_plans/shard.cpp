#include "ops/shard/shard.h"

#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

void plan(Program& program, DType dtype, Quantizer quantizer) {
  constexpr const char* kOp = "compile_kernels";
  constexpr int64_t kSize = 256;
  const Shard shard{.values = program.temporary(dtype, {kSize}), .rows = kSize, .cols = kSize};
  const Blocks blocks = quantizer.blocks();
  const bool per_tensor = blocks == Blocks::kNone;
  quantizer.amax = program.temporary(kFloat32, {1});
  const Tensor block_amax =
      per_tensor ? Tensor{} : program.temporary(kFloat32, block_amax_shape(quantizer, shard));
  partial_amax(program, kOp, shard, quantizer, block_amax);
  partial_cast(
      program, kOp, shard, quantizer, block_amax,
      program.temporary(quantizer.code_dtype(), {kSize / codes_per_byte(blocks)}),
      program.temporary(scale_dtype(blocks), per_tensor ? Dims{1} : scales_shape(blocks, kSize, kSize)));
}

void plan_shards(Program& program) {
  plan(program, kFloat32, {.scaling = Scaling::kCurrent});
  plan(program, kFloat16, {.scaling = Scaling::kBlock, .square = true});
  plan(program, kFloat32, {.scaling = Scaling::kMx});
  plan(program, kBFloat16, {.scaling = Scaling::kNvfp4, .square = true});
}

const KernelPlans kPlans("shard", plan_shards);

}  // namespace
}  // namespace ng

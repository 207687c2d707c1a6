#include "ops/dropout/dropout.h"
#include "ops/qk_norm/qk_norm.h"
#include "ops/quantize/quantize.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";

Rope packed_rope(Program& program, int64_t channels, bool interleaved) {
  const Tensor angles = channels == 0 ? Tensor{} : program.temporary(kFloat32, {64, channels});
  return {.query_angles = angles, .key_angles = angles, .interleaved = interleaved, .kv_heads = 2};
}

void plan_qk_norm(Program& program, DType dtype, int64_t head_size, QkNorm norm, const Rope& rope) {
  const auto heads = [&] { return program.temporary(dtype, {1, 64, 8, head_size}); };
  if (norm.kind == HeadNorm::kRms || norm.kind == HeadNorm::kLayer)
    norm.parameters.query_gamma = norm.parameters.key_gamma = program.temporary(dtype, {head_size});
  const Tensor x = heads();
  normalize_heads(program, kOp, norm, rope, x, SortedHeads::of(heads(), 2));
  normalize_heads_backward(program, kOp, norm, rope, x, SortedHeads::of(heads(), 2), heads(), {});
}

void plan_heads(Program& program) {
  plan_qk_norm(program, kBFloat16, 128, {.kind = HeadNorm::kRms}, packed_rope(program, 128, false));
  plan_qk_norm(program, kFloat16, 80, {.kind = HeadNorm::kLayer, .before_rope = true},
               packed_rope(program, 20, false));
  plan_qk_norm(program, kFloat32, 7, {.kind = HeadNorm::kL2}, packed_rope(program, 0, false));
  plan_qk_norm(program, kBFloat16, 64, {}, packed_rope(program, 64, true));

  Rope rope = packed_rope(program, 64, false);
  rope.positions.offsets = program.temporary(kInt32, {3});
  materialize(program, rotate(program, kOp, rope, program.temporary(kBFloat16, {64, 8, 64})));

  const Dropout drop_path{.random_state = program.temporary(kInt64, {2}), .path_probability = 0.1F};
  materialize(program,
              bias_dropout_add(program, kOp, program.temporary(kBFloat16, {2, 64, 64}), {}, drop_path, {}));
}

const KernelPlans kPlans("heads", plan_heads);

}  // namespace
}  // namespace ng

#include "ops/optimizer/optimizer.h"

#include "ops/multi_tensor/cast.h"
#include "ops/optimizer/qk_clip.h"
#include "plans.h"

namespace ng {
namespace {

using enum DType;

constexpr const char* kOp = "compile_kernels";

// Each rule, each way to hold a weight, and each format of a state, once.
void plan_optimizers(Program& program) {
  const auto matrix = [&](DType dtype) { return program.temporary(dtype, {16, 16}); };
  const auto scaled = [&](DType dtype) {
    return ops::Scaled{matrix(dtype), program.temporary(kFloat32, {2})};
  };
  const ops::Weights split{"split",           matrix(kBFloat16), matrix(kBFloat16),      {},
                           matrix(kBFloat16), scaled(kE4M3),     {matrix(kBFloat16), {}}};
  ops::adam(program, kOp, {}, {&split, 1});
  const ops::Weights mastered{"mastered", matrix(kFloat16), matrix(kFloat16), scaled(kFloat16)};
  ops::sgd(program, kOp, {}, {&mastered, 1});
  const ops::Weights plain{"plain", matrix(kFloat32), matrix(kFloat32), {}, {}, {matrix(kFloat32), {}}};
  ops::muon(program, kOp, {}, {.steps = 1}, {&plain, 1});
  ops::scale_tensors(program, kOp, {}, {&split.first, 1}, {&plain.first, 1});
  const Tensor number = program.temporary(kFloat32, {1});
  const ops::ListedCast cast{plain.parameter, matrix(kE5M2), number, number, number};
  ops::cast_tensors(program, kOp, {&cast, 1});

  const Tensor max_logit = program.temporary(kFloat32, {1});
  const ops::HeadRows rows{"rows", plain.parameter, max_logit, 1, 16, 0, 16};
  ops::raise_max_logit(program, kOp, program.temporary(kFloat32, {1}), max_logit);
  ops::qk_clip(program, kOp, 100, 0.5F, {&rows, 1});
}

const KernelPlans kPlans("optimizer", plan_optimizers);

}  // namespace
}  // namespace ng

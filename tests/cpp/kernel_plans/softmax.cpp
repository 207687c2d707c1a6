#include "ops/softmax/softmax.h"

#include "plans.h"

namespace ng {
namespace {

using enum DType;

void plan_rows(Program& program, DType dtype, int64_t cols, int64_t pitch, bool masked) {
  const Tensor x = program.temporary(dtype, {4, pitch}).slice(1, 0, cols);
  const Tensor y = program.temporary(dtype, {4, cols});
  const ops::Softmax problem{.mask = masked ? program.temporary(kUInt8, {cols}) : Tensor{}};
  ops::softmax(program, "compile_kernels", problem, x, y, {});
  ops::softmax_backward(program, "compile_kernels", problem, y, {}, x, y, {});
}

// A block to a row, ragged rows in part of a warp, and single columns of rows too long for registers.
void plan_softmax(Program& program) {
  plan_rows(program, kBFloat16, 2048, 2048, true);
  plan_rows(program, kFloat32, 77, 77, true);
  plan_rows(program, kFloat16, 40000, 40001, false);
}

const KernelPlans kPlans("softmax", plan_softmax);

}  // namespace
}  // namespace ng

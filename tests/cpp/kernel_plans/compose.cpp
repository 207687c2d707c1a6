#include "ops/compose/compose.h"

#include "ops/activation/activation.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"
#include "ops/quantize/dequantize.h"
#include "ops/scale/scale.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kRows = 256;

Formula in_memory(Program& program, DType dtype, int64_t cols) {
  return {identity(program, program.temporary(dtype, {kRows, cols}))};
}

Formula scaled(Program& program, const Formula& x) {
  return compose(program, {x}, [&](auto inputs) { return scale(program, kOp, inputs[0], 2); });
}

// A norm, a gated activation that reads both its halves, and dropout, in runs of eight columns.
void plan_forward(Program& program) {
  const Norm norm{.rms = true, .gamma = program.temporary(kBFloat16, {512})};
  Formula x{normalize(program, kOp, norm, program.temporary(kBFloat16, {kRows, 512}),
                      NormStatistics::allocate(program, norm, kRows))};
  x = compose(program, {x}, [&](auto inputs) {
    return activate(program, kOp, Activation::named(kOp, "swiglu"), inputs[0]);
  });
  x = compose(program, {x, in_memory(program, kBFloat16, 256)}, [&](auto inputs) {
    return bias_dropout_add(program, kOp, inputs[0], {}, {0.5F, program.temporary(kInt64, {2})}, inputs[1]);
  });
  quantize(program, x.producer, {.scaling = Scaling::kMx}, {.rowwise = true});
}

// A gated gradient from codes and a scaled gradient, in single columns.
void plan_backward(Program& program) {
  const Operand codes{program.temporary(kE4M3, {kRows, 254}), program.temporary(kFloat32, {1})};
  const Formula x{dequantize(program, kOp, codes, kFloat16)};
  const Formula grad = scaled(program, in_memory(program, kFloat16, 127));
  materialize(program, compose(program, {x, grad}, [&](auto inputs) {
                         return activate_backward(program, kOp, Activation::named(kOp, "reglu"), inputs[0],
                                                  inputs[1]);
                       }).producer);
}

void plan_compositions(Program& program) {
  materialize(program, scaled(program, in_memory(program, kFloat32, 256)).producer);
  plan_forward(program);
  plan_backward(program);
}

const KernelPlans kPlans("compose", plan_compositions);

}  // namespace
}  // namespace ng

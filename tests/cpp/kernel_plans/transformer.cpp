#include <vector>

#include "ops/activation/activation.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/gemm/gemm.h"
#include "ops/loss/cross_entropy.h"
#include "ops/norm/norm.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/operand.h"
#include "ops/quantize/scale_update.h"
#include "ops/rope/rope.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kRows = 256;
// Widths that take runs of eight columns, and of one.
constexpr int64_t kEven = 256;
constexpr int64_t kOdd = 254;

Tensor like(Program& program, const Tensor& other) { return program.temporary(other.dtype, other.shape); }
Tensor random_state(Program& program) { return program.temporary(kInt64, {2}); }

Quantizer delayed(Program& program, DType format) {
  return {.scaling = Scaling::kDelayed,
          .format = format,
          .scale = program.temporary(kFloat32, {1}),
          .amax = program.temporary(kFloat32, {1})};
}

// As a linear layer's backward pass asks for it.
Quantized write_gradient(Program& program, const Producer& producer) {
  return quantize(program, producer, delayed(program, kE5M2),
                  {.rowwise = true,
                   .columnwise = true,
                   .column_sums = program.temporary(producer.dtype, {producer.cols})});
}

void plan_writers(Program& program) {
  const auto input = [&](DType dtype, int64_t cols) {
    return identity(program, program.temporary(dtype, {kRows, cols}));
  };
  write_gradient(program, input(kFloat32, kOdd));
  quantize(program, input(kBFloat16, kEven), delayed(program, kE4M3), {.rowwise = true, .columnwise = true});
  quantize(program, input(kFloat16, kEven), {.scaling = Scaling::kCurrent}, {.columnwise = true});
  materialize(program, identity(program, program.temporary(kE4M3, {kRows, kEven}), kBFloat16));
  const Operand codes{program.temporary(kE5M2, {kRows, kEven}), program.temporary(kFloat32, {1})};
  materialize(program, dequantize(program, kOp, codes, kFloat16));
}

void plan_activations(Program& program) {
  const auto plan = [&](const char* name, DType dtype, int64_t cols, bool backward) {
    const Activation activation = Activation::named(kOp, name);
    const Tensor x = program.temporary(dtype, {kRows, activation.gated ? 2 * cols : cols});
    return backward ? activate_backward(program, kOp, activation, x, program.temporary(dtype, {kRows, cols}))
                    : activate(program, kOp, activation, x);
  };
  materialize(program, plan("gelu", kFloat32, kEven, false));
  materialize(program, plan("qgeglu", kFloat16, kOdd, false));
  materialize(program, plan("relu", kBFloat16, kOdd, true));
  materialize(program, plan("clamped_swiglu", kFloat16, kOdd, true));
  write_gradient(program, plan("swiglu", kBFloat16, kEven, true));
  quantize(program, plan("srelu", kBFloat16, kEven, false), delayed(program, kE4M3),
           {.rowwise = true, .plain = program.temporary(kBFloat16, {kRows, kEven})});
}

void plan_norm(Program& program, bool rms, DType dtype, int64_t cols, const Quantizer& quantizer) {
  const Tensor x = program.temporary(dtype, {kRows, cols});
  const Tensor gamma = program.temporary(rms ? dtype : kFloat32, {cols});
  const Norm norm{.rms = rms, .gamma = gamma, .beta = rms ? Tensor{} : like(program, gamma)};
  const NormStatistics statistics = NormStatistics::allocate(program, norm, kRows);
  quantize(program, normalize(program, kOp, norm, x, statistics), quantizer, {.rowwise = true});
  normalize_backward(program, kOp, norm, x, statistics, like(program, x), rms ? like(program, x) : Tensor{},
                     {like(program, x), like(program, gamma), rms ? Tensor{} : like(program, gamma)});
}

// A warp to a row, a block to a row, single columns, and rows too wide for registers.
void plan_norms(Program& program) {
  plan_norm(program, false, kFloat16, kEven, {.scaling = Scaling::kCurrent});
  plan_norm(program, true, kBFloat16, 4096, delayed(program, kE4M3));
  plan_norm(program, true, kFloat32, kOdd, {});
  plan_norm(program, false, kBFloat16, 32768, {});
}

void plan_rope(Program& program) {
  const auto heads = [&](DType dtype, int64_t size) { return program.temporary(dtype, {2, kRows, 4, size}); };
  const Tensor angles = program.temporary(kFloat32, {kRows, 64});
  const Tensor odd_angles = program.temporary(kFloat32, {kRows, 6});
  const Rope packed{.query_angles = angles, .key_angles = angles, .kv_heads = 1};
  materialize(program, rotate(program, kOp, packed, heads(kBFloat16, 64)));
  materialize(program,
              rotate(program, kOp, {.query_angles = odd_angles, .interleaved = true}, heads(kFloat32, 6)));
  materialize(program, rotate_backward(program, kOp, {.query_angles = odd_angles}, heads(kFloat16, 6)));
  write_gradient(program, rotate_backward(program, kOp, {.query_angles = angles, .interleaved = true},
                                          heads(kBFloat16, 64)));
}

void plan_dropout(Program& program) {
  const Dropout dropout{0.1F, random_state(program)};
  const Tensor even = program.temporary(kBFloat16, {kRows, kEven});
  const Tensor odd = program.temporary(kFloat16, {kRows, kOdd});
  materialize(program,
              bias_dropout_add(program, kOp, even, program.temporary(kFloat32, {kEven}), dropout, even));
  materialize(program, bias_dropout_add(program, kOp, odd, {}, dropout, {}));
  materialize(program, bias_dropout_add(program, kOp, odd, {}, {}, odd));
}

void plan_copies(Program& program) {
  dense(program, program.temporary(kBFloat16, {kRows, kEven}), kFloat32);
  dense(program, program.temporary(kFloat32, {2, 3, kRows, kOdd}).transposed(0, 2), kFloat16);
}

// Before FP8 tensor cores, the operands are widened and a kernel multiplies their scales.
void plan_gemm(Program& program) {
  const Operand operand{program.temporary(kE5M2, {kRows, kEven}), program.temporary(kFloat32, {1}), true};
  const Operand weight{program.temporary(kE4M3, {kRows, kEven}), operand.scale_inv, true};
  gemm(program, kOp, weight, operand, program.temporary(kBFloat16, {kRows, kRows}));
}

// The short table of states, and the long one.
void plan_scale_updates(Program& program) {
  const ScaleState state{program.temporary(kFloat32, {3}), program.temporary(kFloat32, {16, 3})};
  for (const size_t count : {1, 1000}) update_scales(program, kOp, {}, std::vector(count, state));
}

// For programs that are compiled, and never run.
struct IdleCarrier final : Carrier {
  void start(const Target& /*target*/, const Message& /*message*/) const override {}
  void wait(const Message& /*message*/) const override {}
  void compare(const Target& /*target*/, const std::string& /*op*/, const std::string& /*name*/,
               const Dims& /*shape*/) const override {}
};

void plan_loss(Program& program, DType dtype, int64_t classes, const Ranks& ranks = {}) {
  const CrossEntropy problem{.logits = program.temporary(dtype, {kRows, classes}),
                             .targets = program.temporary(kInt64, {kRows}),
                             .mean = true,
                             .ranks = ranks};
  const Tensor statistics = program.temporary(kFloat32, cross_entropy_statistics_shape(problem));
  const Tensor loss = program.temporary(kFloat32, {});
  cross_entropy(program, kOp, problem, loss, statistics);
  cross_entropy_backward(program, kOp, problem, statistics, loss, like(program, problem.logits));
}

void plan_transformer(Program& program) {
  plan_writers(program);
  plan_activations(program);
  plan_norms(program);
  plan_rope(program);
  plan_dropout(program);
  plan_copies(program);
  plan_gemm(program);
  plan_scale_updates(program);
  plan_loss(program, kFloat16, 256);
  plan_loss(program, kFloat32, 1000, {.size = 2, .carrier = std::make_shared<IdleCarrier>()});
  plan_loss(program, kBFloat16, 50257);
}

const KernelPlans kPlans("transformer", plan_transformer);

}  // namespace
}  // namespace ng

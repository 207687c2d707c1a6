// The block recipes' writers, and what their products need on each architecture.
#include "ops/activation/activation.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/swizzle.h"
#include "ops/rope/rope.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kSize = 256;

Producer input(Program& program, DType dtype, int64_t cols = kSize) {
  return identity(program, program.temporary(dtype, {kSize, cols}));
}

// As a linear layer's backward pass asks for it.
Quantized gradient(Program& program, const Producer& producer, const Quantizer& quantizer) {
  return quantize(program, producer, quantizer,
                  {.rowwise = true,
                   .columnwise = true,
                   .column_sums = program.temporary(producer.dtype, {producer.cols})});
}

void multiply(Program& program, const Operand& a, const Operand& b) {
  gemm(program, kOp, a, b, program.temporary(kBFloat16, {a.data.rows(), b.data.rows()}));
}

void plan_fp8_blocks(Program& program) {
  const Producer gated = activate_backward(program, kOp, Activation::named(kOp, "swiglu"),
                                           program.temporary(kBFloat16, {kSize, kSize}),
                                           program.temporary(kBFloat16, {kSize, kSize / 2}));
  const Quantized runs =
      gradient(program, gated, {.scaling = Scaling::kBlock, .format = kE5M2, .power_of_two = true});
  const Quantized squares =
      quantize(program, input(program, kFloat32),
               {.scaling = Scaling::kBlock, .power_of_two = true, .square = true}, {.rowwise = true});
  multiply(program, runs.rowwise, squares.rowwise);
}

void plan_mx(Program& program) {
  const Rope rope{.query_angles = program.temporary(kFloat32, {kSize, 6})};
  const Producer rotated = rotate(program, kOp, rope, program.temporary(kFloat16, {1, kSize, 3, 6}));
  const Operand codes =
      quantize(program, rotated, {.scaling = Scaling::kMx},
               {.columnwise = true, .plain = program.temporary(kFloat16, {rotated.rows, rotated.cols})})
          .columnwise;
  multiply(program, codes, codes);
  swizzle_scales(program, codes.blocks, codes.scale_inv, codes.data.rows(),
                 program.temporary(kUInt8, swizzled_shape(codes.blocks, codes.scale_inv, codes.data.rows())));
}

void plan_nvfp4(Program& program) {
  const Quantizer noisy{.scaling = Scaling::kNvfp4,
                        .hadamard = true,
                        .stochastic = true,
                        .random_state = program.temporary(kInt64, {2})};
  const Operand weight = quantize(program, input(program, kBFloat16),
                                  {.scaling = Scaling::kNvfp4, .square = true}, {.columnwise = true})
                             .columnwise;
  multiply(program, gradient(program, input(program, kBFloat16), noisy).rowwise, weight);
  quantize(program, identity(program, input(program, kBFloat16).source.transposed()), noisy,
           {.columnwise = true});
  Operand unaligned = weight;
  unaligned.data.buffer_alignment = 1;
  materialize(program, dequantize(program, kOp, unaligned, kFloat32));
}

void plan_blocks(Program& program) {
  plan_fp8_blocks(program);
  plan_mx(program);
  plan_nvfp4(program);
}

const KernelPlans kPlans("blocks", plan_blocks);

}  // namespace
}  // namespace ng

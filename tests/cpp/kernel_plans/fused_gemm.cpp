// Hopper's product with each kind of ending: paired or in two halves, stored or not, with either writer, and
// with RoPE.
#include "ops/fused_gemm/fused_gemm.h"

#include "ops/rope/rope.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";

void plan(Program& program) {
  if (program.target().architecture != 90) return;
  const int64_t rows = int64_t{128} * program.target().multiprocessors;
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  const auto fuse = [&](const char* name, Quantizer quantizer, const Tensor& bias, bool stores) {
    const auto operand = [&](const Quantizer& how, int64_t lines) {
      return lay_out(temporary, how, lines, 512, {.rowwise = true}).rowwise;
    };
    const Activation activation = Activation::named(kOp, name);
    const Tensor out = temporary(kBFloat16, {rows, 256});
    PendingProduct product(activation);
    ensure(product.accept(program, operand(quantizer, rows),
                          operand({.scaling = quantizer.scaling, .square = true}, 256), out,
                          {.bias = bias, .fast_accumulation = true}),
           "the fused kernel takes the product");
    if (quantizer.scaling == Scaling::kDelayed) quantizer.scale = quantizer.amax = temporary(kFloat32, {1});
    quantize(program, product.feed(activate(program, kOp, activation, out), stores), quantizer,
             {.rowwise = true, .columnwise = true});
  };
  fuse("swiglu", {.scaling = Scaling::kDelayed}, {}, true);
  fuse("gelu", {.scaling = Scaling::kBlock}, temporary(kBFloat16, {256}), false);

  for (const int64_t size : {64, 128}) {
    const Tensor out = temporary(kBFloat16, {rows, 256});
    const auto operand = [&](int64_t lines) { return Operand{temporary(kBFloat16, {lines, 512})}; };
    PendingProduct product = PendingProduct::of_heads(size);
    ensure(product.accept(program, operand(rows), operand(256), out, {}),
           "the fused kernel takes the product");
    const Rope rope{.query_angles = temporary(kFloat32, {rows, size}), .interleaved = size == 128};
    materialize(program,
                product.feed(rotate(program, kOp, rope, out.view({1, rows, 256 / size, size})), false));
  }
}

const KernelPlans kPlans("fused_gemm", plan);

}  // namespace
}  // namespace ng

#include "layers/gemm_pass.h"

#include "core/checks.h"
#include "ops/activation/activation.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/gemm/gemm.h"
#include "ops/scale/scale.h"

namespace ng::layers {
namespace {

ops::Operand operand_of(Program& program, const Factor& factor) {
  if (factor.stored)
    return factor.transposed ? factor.stored->columnwise(program) : factor.stored->rowwise(program);
  const Tensor matrix = ops::reshape(program, factor.plain, {factor.plain.rows(), factor.plain.cols()});
  return {.data = factor.transposed ? matrix.transposed() : matrix};
}

Tensor scaled(Pass& pass, const Tensor& x, float factor) {
  if (factor == 1) return x;
  return ops::materialize(pass.program, ops::scale(pass.program, pass.op, x, factor)).view(x.shape);
}

void write_sum(Pass& pass, const Tensor& x, const Tensor& bias, const Tensor& addend, const Tensor& out) {
  ops::Producer sum = ops::bias_dropout_add(pass.program, pass.op, x, bias, {}, addend);
  sum.dtype = out.dtype;
  ops::write(pass.program, sum, {}, {.plain = out});
}

Tensor activated(Pass& pass, const Tensor& product, const GemmArguments& arguments) {
  Program& program = pass.program;
  const ops::Activation gelu;
  const Tensor& input = arguments.gelu_input;
  if (!arguments.gradient) write_sum(pass, product, arguments.bias, {}, input);
  const Tensor x = ops::cast(program, input, product.dtype);
  const ops::Producer values = arguments.gradient ? ops::activate_backward(program, pass.op, gelu, x, product)
                                                  : ops::activate(program, pass.op, gelu, x);
  return ops::materialize(program, values).view(product.shape);
}

void sum_columns(Program& program, const Factor& factor, const Tensor& sums) {
  const ops::Producer values =
      factor.stored ? factor.stored->values(program, DType::kFloat32) : ops::identity(program, factor.plain);
  ops::write(program, values, {}, {.column_sums = sums});
}

}  // namespace

void plan_gemm(Pass& pass, const GemmArguments& arguments) {
  Program& program = pass.program;
  const Tensor& out = arguments.out;
  Check(pass.op, "out", out).present().wide().min_rank(1).writable();
  Check(pass.op, "bias", arguments.bias).wide().shape({out.cols()});
  Check(pass.op, "GELU's input", arguments.gelu_input).wide().shape(out.shape);
  for (const Factor* factor : {&arguments.a, &arguments.b})
    Check(pass.op, "an operand", factor->plain).wide().min_rank(1);

  const ops::Operand a = operand_of(program, arguments.a);
  const ops::Operand b = operand_of(program, arguments.b);
  const Tensor addend = arguments.beta == 0 ? Tensor{} : scaled(pass, out, arguments.beta);
  ops::GemmOptions options{.fast_accumulation = arguments.fast_accumulation, .tf32 = arguments.tf32};
  if (arguments.alpha == 1 && !arguments.gelu_input) {
    options.bias = arguments.bias;
    options.addend = addend;
    ops::gemm(program, pass.op, a, b, out, options);
  } else {
    Tensor product = program.temporary(DType::kFloat32, out.shape);
    ops::gemm(program, pass.op, a, b, product, options);
    product = scaled(pass, product, arguments.alpha);
    if (arguments.gelu_input) {
      write_sum(pass, activated(pass, product, arguments), {}, addend, out);
    } else {
      write_sum(pass, product, arguments.bias, addend, out);
    }
  }
  if (arguments.column_sums) sum_columns(program, arguments.a, arguments.column_sums);
}

}  // namespace ng::layers

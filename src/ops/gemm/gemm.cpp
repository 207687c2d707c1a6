#include "ops/gemm/gemm.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/gemm/gemm_backends.h"
#include "ops/gemm/gemm_sm90.h"
#include "ops/quantize/dequantize.h"

namespace ng::ops {
namespace {

void check(std::string_view op, const Operand& a, const Operand& b, const Tensor& out,
           const GemmOptions& options) {
  Check(op, "a", a.data).present().rank(2);
  Check(op, "b", b.data).present().rank(2);
  if (a.is_quantized()) {
    a.check(op, "a");
    b.check(op, "b");
  } else {
    Check(op, "a", a.data).wide();
    Check(op, "b", b.data).dtype(a.data.dtype);
    require(!a.scale_inv && !b.scale_inv && !a.amax && !b.amax && b.blocks == Blocks::kNone,
            "{}: the operands are {}, and only FP8 has scales. Leave scale_inv out.", op, a.data.dtype);
  }
  const int64_t unit = a.amax || b.amax ? kStrip : 1;
  require(round_up(a.length(), unit) == round_up(b.length(), unit),
          "{}: a has shape {} and b {}. Give them the same last dimension.", op,
          Dims{a.data.rows(), a.length()}, Dims{b.data.rows(), b.length()});
  Check(op, "out", out).present().wide().min_rank(1).writable();
  require(out.rows() == a.data.rows() && out.cols() == b.data.rows(),
          "{}: out has shape {}. Pass a tensor of shape {}.", op, out.shape,
          Dims{a.data.rows(), b.data.rows()});
  Check(op, "bias", options.bias).wide().shape({out.cols()});
  Check(op, "addend", options.addend).like(out);
}

// The first `length` columns of the operand, in `dtype` and in a layout that BLAS takes. What remains of its
// scales is the factor for the whole tensor.
Operand widen(Program& program, const Operand& operand, DType dtype, int64_t length) {
  const Tensor& data = operand.data;
  Operand wide{.data = data, .scale_inv = operand.scale_inv, .amax = operand.amax};
  if (operand.blocks != Blocks::kNone) {
    wide.data = materialize(program, apply_block_scales(program, operand, dtype)).slice(1, 0, length);
    wide.scale_inv = {};
  } else if (data.dtype != dtype || !is_blas_matrix(data)) {
    const bool transposed = !is_row_major(data) && is_row_major(data.transposed());
    wide.data =
        transposed ? dense(program, data.transposed(), dtype).transposed() : dense(program, data, dtype);
  }
  return wide;
}

// The narrowest type that holds an operand's codes times their blocks' scales. Both 16-bit types hold FP8 and
// NVFP4's products; powers of two need BF16's range, and other scales FP32's precision.
DType widened_dtype(const GemmProblem& problem) {
  if (!problem.a.is_quantized()) return problem.a.data.dtype;
  DType dtype = problem.out.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  for (const Operand& operand : {problem.a, problem.b}) {
    if (operand.blocks == Blocks::kNone || operand.blocks == Blocks::kNvfp4) continue;
    if (operand.blocks != Blocks::kMx && !operand.power_of_two) return DType::kFloat32;
    dtype = DType::kBFloat16;
  }
  return dtype;
}

// Finishes a product that its back end could not: out = product + bias + addend.
void add_terms(Program& program, const Tensor& product, const GemmProblem& problem) {
  Producer sum = bias_dropout_add(program, "gemm", product, problem.options.bias, {}, problem.options.addend);
  sum.dtype = problem.out.dtype;
  write(program, sum, {}, {.plain = problem.out});
}

void plan(Program& program, const GemmProblem& problem) {
  if (problem.a.data.cols() == 0) {
    const Tensor zeros = program.temporary(problem.out.dtype, problem.out.shape);
    fill_zero(program, zeros);
    return add_terms(program, zeros, problem);
  }
  if (gemm_on_hopper(program, problem.a, problem.b, problem.out, problem.options)) return;
  const TensorCores cores = tensor_cores_for(program.target(), problem.a, problem.b);
  if (cores == TensorCores::kNone || !gemm_on_cores(program, problem, cores)) gemm_portable(program, problem);
}

}  // namespace

void gemm_staged(Program& program, const GemmProblem& problem, const Dims& shape) {
  GemmProblem staged = problem;
  staged.out = program.temporary(DType::kFloat32, shape);
  staged.a.data.shape[0] = shape[0];
  staged.b.data.shape[0] = shape[1];
  staged.options.bias = staged.options.addend = {};
  gemm_cuda(program, staged);
  add_terms(program, staged.out.slice(0, 0, problem.out.rows()).slice(1, 0, problem.out.cols()), problem);
}

void gemm_portable(Program& program, GemmProblem problem) {
  auto& [a, b, out, options] = problem;
  const DType dtype = program.target().cuda ? widened_dtype(problem) : DType::kFloat32;
  const int64_t length = std::min(a.length(), b.length());
  options.tf32 = options.tf32 && !a.is_quantized();
  a = widen(program, a, dtype, length);
  b = widen(program, b, dtype, length);
  if (!program.target().cuda) return gemm_cpu(program, problem);
  if (out.dtype == dtype || (out.dtype == DType::kFloat32 && !options.bias))
    return gemm_cuda(program, problem);
  gemm_staged(program, problem, out.shape);
}

void gemm(Program& program, std::string_view op, const Operand& a, const Operand& b, const Tensor& out,
          const GemmOptions& options) {
  check(op, a, b, out, options);
  if (out.numel() == 0) return;
  GemmOptions plain = options;
  plain.bias = dense(program, options.bias, out.dtype);
  plain.addend = as_matrix(program, options.addend);
  if (plain.addend && !is_row_major(plain.addend)) plain.addend = dense(program, plain.addend);
  write_matrix(program, out, [&](const Tensor& matrix) {
    if (is_row_major(matrix)) return plan(program, {a, b, matrix, plain});
    const Tensor staged = program.temporary(matrix.dtype, matrix.shape);  // Its rows run backwards.
    plan(program, {a, b, staged, plain});
    copy(program, staged, matrix);
  });
}

}  // namespace ng::ops

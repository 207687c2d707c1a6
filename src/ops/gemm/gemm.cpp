#include "ops/gemm/gemm.h"

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/dropout/dropout.h"
#include "ops/gemm/gemm_backends.h"

namespace ng::ops {
namespace {

void check(std::string_view op, const Operand& a, const Operand& b, const Tensor& out,
           const GemmOptions& options) {
  Check(op, "a", a.data).present().rank(2);
  Check(op, "b", b.data).present().rank(2);
  if (is_fp8(a.data.dtype)) {
    Check(op, "b", b.data).fp8();
    Check(op, "a's scale_inv", a.scale_inv).present().scalar();
    Check(op, "b's scale_inv", b.scale_inv).present().scalar();
  } else {
    Check(op, "a", a.data).wide();
    Check(op, "b", b.data).dtype(a.data.dtype);
    require(!a.scale_inv && !b.scale_inv,
            "{}: the operands are {}, and only FP8 has scales. Leave scale_inv out.", op, a.data.dtype);
  }
  require(a.data.cols() == b.data.cols(), "{}: a has shape {} and b {}. Give them the same last dimension.",
          op, a.data.shape, b.data.shape);
  Check(op, "out", out).present().wide().min_rank(1).writable();
  require(out.rows() == a.data.rows() && out.cols() == b.data.rows(),
          "{}: out has shape {}. Pass a tensor of shape {}.", op, out.shape,
          Dims{a.data.rows(), b.data.rows()});
  Check(op, "bias", options.bias).wide().shape({out.cols()});
  Check(op, "addend", options.addend).like(out);
}

// The operand in `dtype` and in a layout that BLAS takes, with its orientation kept.
Operand widen(Program& program, const Operand& operand, DType dtype) {
  const Tensor& data = operand.data;
  if (data.dtype == dtype && is_blas_matrix(data)) return operand;
  if (is_row_major(data) || !is_row_major(data.transposed()))
    return {dense(program, data, dtype), operand.scale_inv};
  return {dense(program, data.transposed(), dtype).transposed(), operand.scale_inv};
}

bool suits_fp8_cores(const Operand& operand) {
  return is_row_major(operand.data) && operand.data.has_aligned_rows() &&
         (operand.padded || operand.data.cols() % kFp8Padding == 0) &&
         leading_dimension(operand.data) % kFp8Padding == 0;
}

// Whether FP8 tensor cores can write or read this result.
bool suits_fp8_cores(const Tensor& result) {
  return !result || (result.has_aligned_rows() && result.cols() * size_of(result.dtype) % kVectorBytes == 0 &&
                     leading_dimension(result) * size_of(result.dtype) % kVectorBytes == 0);
}

// Finishes a product that its back end could not: out = product + bias + addend.
void add_terms(Program& program, const Tensor& product, const GemmProblem& problem) {
  Producer sum = bias_dropout_add(program, "gemm", product, problem.options.bias, {}, problem.options.addend);
  sum.dtype = problem.out.dtype;
  write(program, sum, {}, {.plain = problem.out});
}

// Multiplies into an FP32 matrix of `cols` columns, which may count padding, and finishes from there.
void gemm_staged(Program& program, const GemmProblem& problem, int64_t cols) {
  GemmProblem staged = problem;
  staged.out = program.temporary(DType::kFloat32, {problem.out.rows(), cols});
  staged.b.data.shape[0] = cols;
  staged.options.bias = staged.options.addend = {};
  gemm_cuda(program, staged);
  add_terms(program, staged.out.slice(1, 0, problem.out.cols()), problem);
}

void plan_cuda(Program& program, GemmProblem problem) {
  auto& [a, b, out, options] = problem;
  const bool fp8 = is_fp8(a.data.dtype);
  if (fp8 && program.target().has_fp8_tensor_cores() && suits_fp8_cores(a) && suits_fp8_cores(b) &&
      (a.data.dtype == DType::kE4M3 || b.data.dtype == DType::kE4M3) && (b.padded || out.cols() % 8 == 0)) {
    a.data.shape[1] = b.data.shape[1] = round_up(a.data.cols(), kFp8Padding);
    // cuBLASLt takes no FP32 bias with FP8 operands.
    if (suits_fp8_cores(out) && suits_fp8_cores(options.addend) &&
        (!options.bias || out.dtype != DType::kFloat32)) {
      return gemm_cuda(program, problem);
    }
    return gemm_staged(program, problem, round_up(out.cols(), 8));
  }
  // Both 16-bit formats hold every FP8 value.
  const DType widened = out.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  const DType dtype = fp8 ? widened : a.data.dtype;
  a = widen(program, a, dtype);
  b = widen(program, b, dtype);
  if (out.dtype == dtype || (out.dtype == DType::kFloat32 && !options.bias))
    return gemm_cuda(program, problem);
  gemm_staged(program, problem, out.cols());
}

void plan(Program& program, GemmProblem problem) {
  if (problem.a.data.cols() == 0) {
    const Tensor zeros = program.temporary(problem.out.dtype, problem.out.shape);
    fill_zero(program, zeros);
    return add_terms(program, zeros, problem);
  }
  if (program.target().cuda) return plan_cuda(program, problem);
  problem.a = widen(program, problem.a, DType::kFloat32);
  problem.b = widen(program, problem.b, DType::kFloat32);
  gemm_cpu(program, problem);
}

}  // namespace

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

#pragma once

#include "ops/gemm/gemm.h"
#include "ops/gemm/tensor_cores.h"

namespace ng::ops {

// A product that a back end can take as it is: no dimension is zero, out and addend are matrices with
// contiguous rows, the bias is dense and of out's type, and each operand is_blas_matrix().
struct GemmProblem {
  Operand a;
  Operand b;
  Tensor out;
  GemmOptions options;
};

// Whether the rows are contiguous and do not overlap.
inline bool is_row_major(const Tensor& matrix) {
  return matrix.has_contiguous_rows() && (matrix.rows() == 1 || matrix.stride(0) >= matrix.cols());
}
inline bool is_blas_matrix(const Tensor& matrix) {
  return is_row_major(matrix) || is_row_major(matrix.transposed());
}

// The distance between the contiguous runs of such a matrix.
inline int64_t leading_dimension(const Tensor& matrix) {
  const Tensor stored = is_row_major(matrix) ? matrix : matrix.transposed();
  return stored.rows() == 1 && stored.stride(0) < stored.cols() ? stored.cols() : stored.stride(0);
}

// Takes FP32 operands.
void gemm_cpu(Program& program, const GemmProblem& problem);
// Takes codes and scales as tensor cores want them, or wide operands of out's type or with an FP32 out.
void gemm_cuda(Program& program, const GemmProblem& problem);

// The two ways to multiply, which take operands in any layout. The first widens them.
void gemm_portable(Program& program, GemmProblem problem);
// Multiplies codes on `cores`, and returns false, having planned nothing, if their layouts rule that out.
bool gemm_on_cores(Program& program, GemmProblem problem, TensorCores cores);

// Multiplies into an FP32 matrix of `shape`, which may count padding, and finishes from there.
void gemm_staged(Program& program, const GemmProblem& problem, const Dims& shape);

}  // namespace ng::ops

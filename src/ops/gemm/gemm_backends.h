#pragma once

#include "ops/gemm/gemm.h"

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
// Takes FP8 operands as tensor cores want them, or wide ones of out's type or with an FP32 out.
void gemm_cuda(Program& program, const GemmProblem& problem);

}  // namespace ng::ops

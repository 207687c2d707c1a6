// FP32 matrix products through OpenBLAS, on the calling thread. Callers spread tiles over threads themselves.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/library.h"

namespace ng::cpu {

// Element (i, j) is data[i * stride + j], or data[j * stride + i] if `transposed`.
struct BlasOperand {
  const float* data;
  int64_t stride;
  bool transposed = false;
};

// c[m, n] = alpha * a[m, k] * b[k, n] + beta * c.
void sgemm(int64_t m, int64_t n, int64_t k, float alpha, BlasOperand a, BlasOperand b, float beta, float* c,
           int64_t c_stride);

// y[n] = alpha * x[k] * b[k, n], with k > 0. Unlike sgemm, it reads b once and does not pack it.
void sgemv(int64_t n, int64_t k, float alpha, BlasOperand x, BlasOperand b, float* y);

LibraryInfo blas_info();

}  // namespace ng::cpu

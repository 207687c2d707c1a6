// CPU kernels compute on runs of FP32. These move such runs from and to any floating-point format.
#pragma once

#include "core/dtype.h"

namespace ng::cpu {

// `index` counts elements from `data`.
void load(const void* data, DType dtype, int64_t index, int64_t count, float* values);
void store(void* data, DType dtype, int64_t index, int64_t count, const float* values);
// Rounds in place to the nearest values of `dtype`.
void round_to(DType dtype, int64_t count, float* values);

inline void load(const MatrixRef& matrix, int64_t row, int64_t col, int64_t count, float* values) {
  load(matrix.data, matrix.dtype, row * matrix.stride + col, count, values);
}

inline void store(const MatrixRef& matrix, int64_t row, int64_t col, int64_t count, const float* values) {
  store(matrix.data, matrix.dtype, row * matrix.stride + col, count, values);
}

// Adds a run of `matrix` to `values`. An absent matrix adds nothing.
void accumulate(const MatrixRef& matrix, int64_t row, int64_t col, int64_t count, float* values);

}  // namespace ng::cpu

// Single elements whose type is known only at run time. For small side inputs, such as counts and weights,
// which are not worth an instance of a kernel for each type.
#pragma once

#include "core/formats.h"

namespace ng {

// `matrix` is real, int32 or int64.
template <class Value>
NG_PORTABLE Value load_any(const MatrixRef& matrix, int64_t row, int64_t col = 0) {
  const int64_t at = row * matrix.stride + col;
  switch (matrix.dtype) {
    case DType::kFloat32:
      return static_cast<Value>(static_cast<const float*>(matrix.data)[at]);
    case DType::kBFloat16:
      return static_cast<Value>(to_float(static_cast<const bf16*>(matrix.data)[at]));
    case DType::kFloat16:
      return static_cast<Value>(to_float(static_cast<const f16*>(matrix.data)[at]));
    case DType::kInt32:
      return static_cast<Value>(static_cast<const int32_t*>(matrix.data)[at]);
    case DType::kInt64:
      return static_cast<Value>(static_cast<const int64_t*>(matrix.data)[at]);
    default:
      return static_cast<Value>(static_cast<const double*>(matrix.data)[at]);
  }
}

// `matrix` is real.
template <class Value>
NG_PORTABLE void store_any(const MatrixRef& matrix, int64_t row, int64_t col, Value value) {
  const int64_t at = row * matrix.stride + col;
  switch (matrix.dtype) {
    case DType::kFloat32:
      static_cast<float*>(matrix.data)[at] = static_cast<float>(value);
      break;
    case DType::kBFloat16:
      static_cast<bf16*>(matrix.data)[at] = from_float<bf16>(static_cast<float>(value));
      break;
    case DType::kFloat16:
      static_cast<f16*>(matrix.data)[at] = from_float<f16>(static_cast<float>(value));
      break;
    default:
      static_cast<double*>(matrix.data)[at] = value;
  }
}

}  // namespace ng

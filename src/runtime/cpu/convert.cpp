#include "runtime/cpu/convert.h"

#include "runtime/cpu/threads.h"

namespace ng::cpu {

NG_VECTORISED void load(const void* data, DType dtype, int64_t index, int64_t count,
                        float* __restrict values) {
  dispatch_float(dtype, [=]<class T>(T) {
    const T* source = static_cast<const T*>(data) + index;
    for (int64_t i = 0; i < count; ++i) values[i] = to_float(source[i]);
  });
}

NG_VECTORISED void store(void* data, DType dtype, int64_t index, int64_t count,
                         const float* __restrict values) {
  dispatch_float(dtype, [=]<class T>(T) {
    T* destination = static_cast<T*>(data) + index;
    for (int64_t i = 0; i < count; ++i) destination[i] = from_float<T>(values[i]);
  });
}

NG_VECTORISED void round_to(DType dtype, int64_t count, float* values) {
  dispatch_float(dtype, [=]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) values[i] = to_float(from_float<T>(values[i]));
  });
}

NG_VECTORISED void accumulate(const MatrixRef& matrix, int64_t row, int64_t col, int64_t count,
                              float* __restrict values) {
  if (matrix.data == nullptr) return;
  dispatch_float(matrix.dtype, [&]<class T>(T) {
    const T* source = static_cast<const T*>(matrix.data) + row * matrix.stride + col;
    for (int64_t i = 0; i < count; ++i) values[i] += to_float(source[i]);
  });
}

}  // namespace ng::cpu

// Makes a matrix NaN if a kernel has found its offsets invalid.
#include "ops/conv/offsets_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kPoisonThreads) poison_if_refused(const __grid_constant__ PoisonParams p) {
  if (*p.refused == 0) return;
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    for (int64_t col = threadIdx.x; col < p.cols; col += kPoisonThreads) {
      store_real<T>(p.data, row * p.row_stride + col * p.col_stride, float_of(0x7FFFFFFFU));
    }
  }
}

}  // namespace ng

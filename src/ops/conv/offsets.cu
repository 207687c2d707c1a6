// Fills a matrix, depending on what a kernel has found in its offsets.
#include "ops/conv/offsets_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kFillThreads) fill_if(const __grid_constant__ FillIfParams p) {
  if ((*p.flag != 0) != p.if_set) return;
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    for (int64_t col = threadIdx.x; col < p.cols; col += kFillThreads) {
      store_real<T>(p.data, row * p.row_stride + col * p.col_stride, p.value);
    }
  }
}

}  // namespace ng

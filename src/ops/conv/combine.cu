// a * b + c on signals of any strides. A warp takes a piece of a row.
#include "ops/conv/combine_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kCombineThreads) combine(const __grid_constant__ CombineParams p) {
  const int64_t warp = (int64_t{blockIdx.x} * kCombineThreads + threadIdx.x) / kWarpSize;
  const int64_t pieces = ceil_div(p.length, kCombinePiece);
  const int64_t row = warp / pieces;
  const int64_t first = (warp - row * pieces) * kCombinePiece;
  if (row >= p.rows) return;
  combine_row<T>(p, row, first + threadIdx.x % kWarpSize, min(first + kCombinePiece, p.length), kWarpSize);
}

}  // namespace ng

// Column sums of a few hundred rows of partial sums.
//
// Algorithm: a block takes 16 columns and spreads the rows over 64 threads each, since latency is the limit:
//   the partials were just written and are still in L2. Shared memory joins the threads in a fixed order.
#include "ops/reduce/reduce_params.h"
#include "runtime/cuda/overlap.cuh"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kReduceThreads) sum_partials(const __grid_constant__ ReduceParams p) {
  wait_for_earlier_kernels();
  constexpr int kLanes = kReduceThreads / kReduceCols;
  static_assert(kLanes == 2 * kWarpSize);
  __shared__ Real<T> shares[kReduceCols][kLanes + 2];

  const int64_t first_col = int64_t{blockIdx.x} * kReduceCols;
  const int64_t col = min(first_col + threadIdx.x % kReduceCols, p.cols - 1);
  Real<T> sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x / kReduceCols; row < p.rows; row += kLanes) {
    sum += load<Real<T>, 1>(p.partials, row, col).element;
  }
  shares[threadIdx.x % kReduceCols][threadIdx.x / kReduceCols] = sum;
  __syncthreads();

  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (warp >= kReduceCols || first_col + warp >= p.cols) return;
  sum = warp_reduce<Sum>(shares[warp][lane] + shares[warp][lane + kWarpSize]);
  if (lane == 0) store_real<T>(p.sums.data, first_col + warp, sum);
}

// For few rows, a thread to a column.
template <class T>
__global__ void __launch_bounds__(kFewRowsThreads) sum_few_partials(const __grid_constant__ ReduceParams p) {
  wait_for_earlier_kernels();
  const int64_t col = int64_t{blockIdx.x} * kFewRowsThreads + threadIdx.x;
  if (col >= p.cols) return;
  Real<T> sum = 0;
#pragma unroll 8
  for (int64_t row = 0; row < p.rows; ++row) sum += load<Real<T>, 1>(p.partials, row, col).element;
  store_real<T>(p.sums.data, col, sum);
}

}  // namespace ng

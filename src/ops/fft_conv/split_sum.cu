// Adds up, in a fixed order, the shares of a filter's gradient that several tasks computed.
#include "ops/fft_conv/product_params.h"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kSplitSumThreads)
    sum_splits(const __grid_constant__ ProductParams p, const ScratchParams shares) {
  const int64_t element = int64_t{blockIdx.x} * kSplitSumThreads + threadIdx.x;
  if (element >= p.filters * p.grad_filter.rows * p.grad_filter.cols || p.items() == 0) return;
  sum_splits_at<T>(p, static_cast<const Real<T>*>(shares.data), element);
}

}  // namespace ng

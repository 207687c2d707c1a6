// values * factors, or -exp(values), a thread for each element. A filter is small, so the launch is the cost.
#include "ops/hyena_filter/hyena_filter_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class Value, class Factor, class Out>
__global__ void __launch_bounds__(kHyenaFilterThreads)
    hyena_filter(const __grid_constant__ HyenaFilterParams p) {
  const int64_t i = int64_t{blockIdx.x} * kHyenaFilterThreads + threadIdx.x;
  if (i >= p.count) return;
  const float value = load_one<Value>(p.values.data, i);
  if constexpr (kPresent<Factor>) {
    store_one<Out>(p.out.data, i, value * load_one<Factor>(p.factors.data, i));
  } else {
    store_one<Out>(p.out.data, i, -fast_exp(value));
  }
}

}  // namespace ng

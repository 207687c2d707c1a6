// The balancing loss's partial sums, and its gradient.
//
// Algorithm: a block takes a run of elements, whatever the number of columns.
// Traffic: the probabilities are read once, or their gradient is written once.
// Limits: no atomics, so results repeat bit for bit.
#include "ops/router/balance_loss_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kBalanceThreads) balance_loss(const __grid_constant__ BalanceLossParams p) {
  constexpr int kSteps = kBalanceTile / kBalanceThreads;
  __shared__ TeamReducer<kBalanceThreads>::Storage storage;
  const BalanceTile tile(p, blockIdx.x);
  float probs[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int i = step * kBalanceThreads + threadIdx.x;
    probs[step] = i < tile.size ? load_one<T>(p.probs.data, tile.first + i) : 0.0F;
  }
  Floats<1> sum = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    sum[0] = fmaf(probs[step], tile.count(p, step * kBalanceThreads + threadIdx.x), sum[0]);
  sum = TeamReducer<kBalanceThreads>(storage).reduce<Sum>(sum);
  if (threadIdx.x == 0) p.partials[blockIdx.x] = sum[0] * p.factor;
}

template <class T>
__global__ void __launch_bounds__(kBalanceThreads)
    balance_loss_backward(const __grid_constant__ BalanceLossParams p) {
  const BalanceTile tile(p, blockIdx.x);
  const float factor = p.factor * load_any<float>(p.grad_loss, 0);
  for (int i = threadIdx.x; i < tile.size; i += kBalanceThreads)
    store_one<T>(p.probs.data, tile.first + i, factor * tile.count(p, i));
}

}  // namespace ng

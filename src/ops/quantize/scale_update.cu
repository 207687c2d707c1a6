// Delayed scaling's update, for every quantizer of a model at once.
//
// Algorithm: a block takes one slot. It shifts the history in place, a stretch at a time, with a barrier
//   between reading a stretch and writing it, and finds the maximum on the way.
#include "ops/quantize/scale_update_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <int kCapacity>
__global__ void __launch_bounds__(kScaleUpdateThreads)
    update_scales(const __grid_constant__ ScaleUpdateParams<kCapacity> p) {
  constexpr int kRowsPerThread = 4;
  const auto& state = p.states[blockIdx.x / p.most_slots];
  const int slot = blockIdx.x % p.most_slots;
  if (slot >= state.slots) return;
  const auto history = [&](int row) -> float& { return state.history[row * state.slots + slot]; };
  const float newest = history(0);
  if (newest == 0.0F) return;

  float largest = newest;
  for (int first = 1; first < state.length; first += kScaleUpdateThreads * kRowsPerThread) {
    const auto row_of = [&](int i) {
      return first + i * kScaleUpdateThreads + static_cast<int>(threadIdx.x);
    };
    float values[kRowsPerThread];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) values[i] = row_of(i) < state.length ? history(row_of(i)) : 0.0F;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      largest = fmaxf(largest, values[i]);
      if (row_of(i) > 1 && row_of(i) < state.length) history(row_of(i) - 1) = values[i];
    }
  }

  __shared__ TeamReducer<kScaleUpdateThreads>::Storage storage;
  largest = TeamReducer<kScaleUpdateThreads>(storage).reduce<Max>({largest})[0];
  if (threadIdx.x != 0) return;
  history(state.length - 1) = newest;
  history(0) = 0.0F;
  state.scale[slot] = scale_for(p.most_recent ? newest : largest, p.target, state.scale[slot]);
}

}  // namespace ng

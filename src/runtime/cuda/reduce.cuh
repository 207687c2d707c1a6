// Reductions across threads. Their order is fixed, so results repeat bit for bit.
#pragma once

#include "runtime/cuda/vectors.cuh"

namespace ng {

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFFU;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

struct Sum {
  template <class Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

__device__ inline float infinity() { return float_of(kInfinityBits); }

// Ignores NaN.
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each run of kLanes lanes, all of which get the result.
template <class Op, int kLanes = kWarpSize, class Value>
__device__ Value warp_reduce(Value value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = Op{}(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// Reduces N values at once over each team of kTeam consecutive threads, all of which get the results. Every
// thread of the block must call. Two buffers in turn make one barrier a call enough.
template <int kThreads, int kTeam = kThreads, int N = 1>
class TeamReducer {
  static_assert(kTeam % kWarpSize == 0 && kThreads % kTeam == 0);

 public:
  using Storage = float[2][N][kThreads / kWarpSize];

  __device__ explicit TeamReducer(Storage& storage) : storage_(storage) {}

  template <class Op>
  __device__ Floats<N> reduce(Floats<N> x) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = warp_reduce<Op>(x[i]);
    if constexpr (kTeam > kWarpSize) {
      auto& partials = storage_[turn_ ^= 1];
      if (lane() == 0) {
#pragma unroll
        for (int i = 0; i < N; ++i) partials[i][threadIdx.x / kWarpSize] = x[i];
      }
      __syncthreads();
      const int first = threadIdx.x / kTeam * (kTeam / kWarpSize);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x[i] = partials[i][first];
#pragma unroll
        for (int warp = 1; warp < kTeam / kWarpSize; ++warp) x[i] = Op{}(x[i], partials[i][first + warp]);
      }
    }
    return x;
  }

 private:
  Storage& storage_;
  int turn_ = 0;
};

// Raises *amax to the largest `value` in the block. A maximum does not depend on the order of the atomics,
// and non-negative floats compare as their bits do.
template <int kThreads>
__device__ void raise_amax(float* amax, float value) {
  __shared__ uint32_t partials[kThreads / kWarpSize];
  const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(value));
  if (lane() == 0) partials[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    const uint32_t of_block = __reduce_max_sync(kWholeWarp, partials[threadIdx.x % (kThreads / kWarpSize)]);
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(amax), of_block);
  }
}

}  // namespace ng

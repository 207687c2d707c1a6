// The router, forward and backward. router_params.h has the arithmetic.
//
// Algorithm: a warp to a token. It keeps a key for each expert in shared memory, and each round of the choice
//   is two warp-wide reductions. Backward computes the scores again.
// Traffic: forward reads the logits and writes probabilities and a mask; backward reads all three, with
//   gradients for probabilities, and writes one gradient. Up to 512 experts stay in registers, and more are
//   read again from L1.
// Limits: the choice takes topk * experts steps. Thousands of keys go to the workspace.
#include "ops/router/router_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

struct Warp {
  static constexpr int kSize = kWarpSize;

  __device__ static int member() { return threadIdx.x % kWarpSize; }
  __device__ static int64_t token() {
    return int64_t{blockIdx.x} * (kRouterThreads / kSize) + threadIdx.x / kSize;
  }
  __device__ static void sync() { __syncwarp(); }
  __device__ static float sum(float value) { return warp_reduce<Sum>(value); }
  __device__ static uint32_t most(uint32_t value) { return __reduce_max_sync(kWholeWarp, value); }
  __device__ static int least(int value) { return __reduce_min_sync(kWholeWarp, value); }
  __device__ static uint64_t most_among(uint64_t value, int members) {
    for (int distance = members / 2; distance > 0; distance /= 2)
      value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
    return value;
  }
  template <int N, class Visit>
  __device__ static void unroll(Visit visit) {
#pragma unroll
    for (int i = 0; i < N; ++i) visit(i);
  }
  template <class T>
  __device__ static float load(const T* element) {
    return load_one<T>(element, 0);
  }
  template <class T>
  __device__ static void store(T* element, float value) {
    store_one<T>(element, 0, value);
  }
};

template <class T, int kSlots, bool kKeysAreShared>
__global__ void __launch_bounds__(kRouterThreads) route(const __grid_constant__ RouterParams p) {
  extern __shared__ uint32_t shared_keys[];
  const int64_t token = Warp::token();
  if (token >= p.tokens) return;
  const int keys = p.experts + p.groups;
  TokenRouter<T, Warp, kSlots>(p, token).forward(kKeysAreShared ? shared_keys + threadIdx.x / kWarpSize * keys
                                                                : p.keys + token * keys);
}

template <class T, int kSlots>
__global__ void __launch_bounds__(kRouterThreads) route_backward(const __grid_constant__ RouterParams p) {
  if (Warp::token() < p.tokens) TokenRouter<T, Warp, kSlots>(p, Warp::token()).backward();
}

}  // namespace ng

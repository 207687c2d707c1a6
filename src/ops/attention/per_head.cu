// For each head: ALiBi's default slope, the largest score, and the gradient of the sink's logit.
//
// Algorithm: a block reduces a chunk of one head's queries, and a second launch reduces the chunks. There are
//   no atomics, so results repeat bit for bit.
// Traffic: a number for each real query, and for the sinks its rows of out and grad_out.
// Limits: contiguous rows.
#include "ops/attention/per_head_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

__global__ void __launch_bounds__(kPerHeadThreads) alibi_slopes(const __grid_constant__ SlopesParams p) {
  const int64_t head = int64_t{blockIdx.x} * kPerHeadThreads + threadIdx.x;
  if (head < p.heads) p.slopes[head] = alibi_slope(head, p.heads);
}

template <class Op>
__device__ float identity_of() {
  return kSame<Op, Max> ? -float_of(kInfinityBits) : 0.0F;
}

template <class Op>
__device__ float block_reduce(float value) {
  using Reducer = TeamReducer<kPerHeadThreads>;
  __shared__ Reducer::Storage storage;
  return Reducer(storage).reduce<Op>({value})[0];
}

// A reducer's term() gives the share of the query `index`, one to a thread. Whole warps call it.
struct MaxLogit {
  using Op = Max;

  __device__ static float term(const AttentionParams& p, int64_t head, int64_t index, bool exists) {
    return exists ? largest_score(p, {p, head, index}) : identity_of<Op>();
  }
};

template <class T>
struct SinkGradient {
  using Op = Sum;

  // The warp takes its lanes' queries in turn, so that it reads along rows.
  __device__ static float term(const AttentionParams& p, int64_t head, int64_t index, bool exists) {
    const QueryRow query(p, head, exists ? index : 0);
    const uint32_t real = __ballot_sync(kWholeWarp, exists && query.is_real);
    const int lane = threadIdx.x % kWarpSize;
    float delta = 0;
#pragma unroll 4
    for (int owner = 0; owner < kWarpSize; ++owner) {
      const int64_t out = __shfl_sync(kWholeWarp, p.out.offset(query.batch, head, query.row), owner);
      const int64_t grad = __shfl_sync(kWholeWarp, p.grad_out.offset(query.batch, head, query.row), owner);
      const int64_t cols = (real >> owner & 1) != 0 ? p.value_size : 0;
      float dot = 0;
      for (int64_t col = lane; col < cols; col += kWarpSize) {
        dot = fmaf(load_one<T>(p.out.first.data, out + col), load_one<T>(p.grad_out.first.data, grad + col),
                   dot);
      }
      dot = warp_reduce<Sum>(dot);
      if (lane == owner) delta = dot;
    }
    return sink_term(p, head, query, delta);
  }
};

template <class Reducer>
__global__ void __launch_bounds__(kPerHeadThreads)
    reduce_rows(const __grid_constant__ AttentionParams p, const __grid_constant__ HeadReduction to) {
  static_assert(kRowsPerChunk == kPerHeadThreads);
  const int64_t index = blockIdx.x % to.chunks * kRowsPerChunk + threadIdx.x;
  const float total =
      block_reduce<typename Reducer::Op>(Reducer::term(p, blockIdx.x / to.chunks, index, index < to.rows));
  if (threadIdx.x == 0) to.partials[blockIdx.x] = total;
}

template <class Op>
__global__ void __launch_bounds__(kPerHeadThreads) reduce_chunks(const __grid_constant__ HeadReduction to) {
  float total = identity_of<Op>();
  for (int64_t chunk = threadIdx.x; chunk < to.chunks; chunk += kPerHeadThreads) {
    total = Op{}(total, to.partials[blockIdx.x * to.chunks + chunk]);
  }
  total = block_reduce<Op>(total);
  if (threadIdx.x != 0) return;
  const int64_t index = blockIdx.x * to.result_stride;
  if (to.dtype == DType::kFloat32) store_one<float>(to.result, index, total);
  if (to.dtype == DType::kFloat16) store_one<f16>(to.result, index, total);
  if (to.dtype == DType::kBFloat16) store_one<bf16>(to.result, index, total);
}

}  // namespace ng

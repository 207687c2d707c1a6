// For each head: ALiBi's default slope, the largest score, and the gradient of the sink's logit.
//
// Algorithm: a block reduces a chunk of one head's queries, one to a thread, and a second launch reduces
//   the chunks. There are no atomics, so results repeat bit for bit.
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

// A reducer's term() is the share of one real query.
struct MaxLogit {
  using Op = Max;

  __device__ static float term(const AttentionParams& p, int64_t, const QueryRow& query) {
    return largest_score(p, query);
  }
};

// A load takes kWidth elements.
template <class T, int kWidth>
struct SinkGradient {
  using Op = Sum;

  __device__ static float term(const AttentionParams& p, int64_t head, const QueryRow& query) {
    const int64_t out = p.out.offset(query.batch, head, query.row);
    const int64_t grad_out = p.grad_out.offset(query.batch, head, query.row);
    float delta = 0;
#pragma unroll 8
    for (int64_t col = 0; col < p.value_size; col += kWidth) {
      const Floats<kWidth> x = unpack(load<T, kWidth>(p.out.first.data, out + col));
      const Floats<kWidth> y = unpack(load<T, kWidth>(p.grad_out.first.data, grad_out + col));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) delta = fmaf(x[i], y[i], delta);
    }
    return sink_term(p, head, query, delta);
  }
};

template <class Reducer>
__global__ void __launch_bounds__(kPerHeadThreads)
    reduce_rows(const __grid_constant__ AttentionParams p, const __grid_constant__ HeadReduction to) {
  static_assert(kRowsPerChunk == kPerHeadThreads);
  using Op = typename Reducer::Op;
  const int64_t head = blockIdx.x % p.query_heads;  // Neighbouring heads are neighbours in memory.
  const int64_t chunk = blockIdx.x / p.query_heads;
  const int64_t index = chunk * kRowsPerChunk + threadIdx.x;
  float total = identity_of<Op>();
  if (index < to.rows) {
    const QueryRow query(p, head, index);
    if (query.is_real) total = Reducer::term(p, head, query);
  }
  total = block_reduce<Op>(total);
  if (threadIdx.x == 0) to.partials[head * to.chunks + chunk] = total;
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

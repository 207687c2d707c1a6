// Adds attention to further keys to the results so far: each is weighted by its share of the sum of
// exponentials.
//
// Algorithm: neighbouring lanes share a head of a query, and each works out its weights.
// Traffic: the part is read, and the total read and written, except for the queries that are skipped.
// Limits: contiguous heads, whose size is a multiple of N and whose addresses are aligned for N elements.
#include "ops/attention/merge_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class Part, class Total, int N>
__global__ void __launch_bounds__(kJoinThreads) merge_attention(const __grid_constant__ MergeParams p) {
  const int lane = threadIdx.x % p.lanes;
  const MergedHead head(p, int64_t{blockIdx.x} * (kJoinThreads / p.lanes) + threadIdx.x / p.lanes);
  __syncwarp();  // Every lane has read what the first one replaces.
  if (!head.changes) return;
  if (lane == 0) p.log_sum_exp[head.statistic] = head.log_sum_exp;
  for (int64_t col = lane * N; col < p.size; col += p.lanes * N) {
    const Floats<N> part = unpack(load<Part, N>(p.part.first.data, head.part + col));
    Floats<N> total = unpack(load<Total, N>(p.out.first.data, head.out + col));
#pragma unroll
    for (int k = 0; k < N; ++k) total[k] = head.merged(total[k], part[k]);
    store(p.out.first.data, head.out + col, pack<Total>(total));
  }
}

}  // namespace ng

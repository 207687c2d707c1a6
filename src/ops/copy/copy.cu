// Strided copy with a cast.
//
// Algorithm: threads walk the destination in memory order, in runs of kWidth elements, and load all their
//   runs before they store the first.
// Traffic: each element is read once and written once.
// Limits: reads coalesce only where the two tensors share their innermost axis. transpose.cu takes the
//   others.
#include "ops/copy/copy_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class From, class To, int kRank, int kWidth>
__global__ void __launch_bounds__(kCopyThreads) copy(const __grid_constant__ CopyParams p) {
  const int64_t first = (int64_t{blockIdx.x} * kCopyThreads * kCopyRunsPerThread + threadIdx.x) * kWidth;
  Packed<From, kWidth> runs[kCopyRunsPerThread];
  int64_t destinations[kCopyRunsPerThread];
#pragma unroll
  for (int i = 0; i < kCopyRunsPerThread; ++i) {
    const CopyOffsets at = offsets_of(p, kRank, min(first + i * kCopyThreads * kWidth, p.count - kWidth));
    runs[i] = load<From, kWidth>(p.source, at.source);
    destinations[i] = at.destination;
  }
#pragma unroll
  for (int i = 0; i < kCopyRunsPerThread; ++i) {
    if (first + i * kCopyThreads * kWidth >= p.count) return;
    if constexpr (kSame<From, To>) {
      store(p.destination, destinations[i], runs[i]);
    } else {
      store(p.destination, destinations[i], pack<To>(unpack(runs[i])));
    }
  }
}

}  // namespace ng

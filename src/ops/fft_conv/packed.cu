// Sorts packed sequences into buckets on the device, so that the host need not wait to learn their lengths.
//
// Algorithm: one block checks the offsets. Then a warp takes a bucket, and lists its segments in the order of
//   the sequences, which fixes the order in which the filter's gradient is summed.
#include "ops/fft_conv/packed_params.h"
#include "runtime/cuda/scan.cuh"

namespace ng {

template <int kThreads>
__global__ void __launch_bounds__(kThreads) fill_buckets(const __grid_constant__ BucketParams p) {
  const Offsets& offsets = p.offsets;
  bool valid = true;
  for (int64_t i = threadIdx.x; i <= offsets.sequences; i += kThreads) valid &= offsets.is_valid_at(i);
  valid = __syncthreads_and(valid);
  if (threadIdx.x == 0) *p.refused = !valid;

  for (int index = threadIdx.x / kWarpSize; index < p.bucket_count; index += kThreads / kWarpSize) {
    const Bucket& bucket = p.buckets[index];
    int listed = 0;
    for (int64_t first = 0; valid && first < offsets.sequences; first += kWarpSize) {
      const int64_t begin = offsets[min(first + lane(), offsets.sequences)];
      const int64_t length = offsets[min(first + lane() + 1, offsets.sequences)] - begin;
      const int count = bucket.segments_in(length);
      const int through_mine = warp_prefix_sum(count);
      bucket.list(listed + through_mine - count, count, begin, length);
      listed += __shfl_sync(kWholeWarp, through_mine, kWarpSize - 1);
    }
    if (lane() == 0) p.counts[index] = listed;
  }
}

}  // namespace ng

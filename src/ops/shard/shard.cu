// The amaxes and the codes of one rank's range of a matrix.
//
// Algorithm: a thread takes one strip. Amaxes rise by atomic maxima of their bits, which do not depend on
//   order; most are skipped after a read. The cast's last blocks write the scales.
// Traffic: each kernel reads the shard once, by vectors wherever a whole strip is aligned.
#include "ops/shard/shard_params.h"

namespace ng {

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kShardThreads + threadIdx.x; }

template <class T, Blocks kBlocks>
__global__ void __launch_bounds__(kShardThreads) partial_amax(const __grid_constant__ ShardParams p) {
  if (thread_index() >= p.strips) return;
  Strip<T>(p, thread_index()).template measure<kBlocks>([](float* amax, uint32_t bits) {
    // A stale read is too low, and only costs an atomic.
    if (bits > bits_of(*amax)) atomicMax(reinterpret_cast<uint32_t*>(amax), bits);
  });
}

template <class T, Blocks kBlocks>
__global__ void __launch_bounds__(kShardThreads) partial_cast(const __grid_constant__ ShardParams p) {
  const int64_t index = thread_index();
  if (index < p.strips) {
    Strip<T>(p, index).template cast<kBlocks>();
  } else if (index - p.strips < p.scale_lines * p.scales_in_line) {
    write_shard_scale<kBlocks>(p, index - p.strips);
  }
}

}  // namespace ng

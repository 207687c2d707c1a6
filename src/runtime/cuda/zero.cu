// Clears a program's zeros. In a graph, a memset would cost a gap of some microseconds on either side.
#include "runtime/cuda/overlap.cuh"

namespace ng {

__global__ void clear_vectors(uint4* vectors, int64_t count) {
  wait_for_earlier_kernels();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) vectors[index] = {};
}

}  // namespace ng

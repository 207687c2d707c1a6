// A thread numbers one token. Each block first checks the offsets, if there are any.
#include "ops/conv/sequences_params.h"

namespace ng {

__global__ void __launch_bounds__(kSequenceThreads)
    number_sequences(const __grid_constant__ SequenceParams p) {
  bool valid = true;
  if (p.ids == nullptr) {
    for (int64_t i = threadIdx.x; i <= p.offsets.sequences; i += kSequenceThreads)
      valid &= p.offsets.is_valid_at(i);
    valid = __syncthreads_and(valid);
    if (blockIdx.x == 0 && threadIdx.x == 0) *p.refused = !valid;
  }
  const int64_t token = int64_t{blockIdx.x} * kSequenceThreads + threadIdx.x;
  const int64_t batch = token / p.length;
  const int64_t time = token - batch * p.length;
  if (batch >= p.batch) return;
  if (p.ids != nullptr && sequence_id(p, batch, time) > kLargestSequenceId) *p.refused = 1;
  p.numbers[batch * p.numbers_stride + time] = valid ? sequence_number(p, batch, time) : 0;
}

}  // namespace ng

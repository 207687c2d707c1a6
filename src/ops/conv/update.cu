// The decoding step of a causal convolution. A thread owns one channel's state, so the update needs no
// barrier.
#include "ops/conv/update_params.h"

namespace ng {

template <class T, int kTaps>
__global__ void __launch_bounds__(kUpdateThreads) conv_update(const __grid_constant__ ConvUpdateParams p) {
  const int64_t thread = int64_t{blockIdx.x} * kUpdateThreads + threadIdx.x;
  if (thread >= p.batch * p.channels.value) return;
  update_channel<T, kTaps>(p, p.channels.quotient(thread), p.channels.remainder(thread));
}

}  // namespace ng

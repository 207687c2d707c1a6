// Carries the modes across stretches of a sequence, a thread for each mode of each row. Each input is read
// once.
#include "ops/modal/carry_params.h"

namespace ng {

template <class R>
__global__ void __launch_bounds__(kCarryThreads) carry_modes(const __grid_constant__ CarryParams p) {
  const int64_t index = int64_t{blockIdx.x} * kCarryThreads + threadIdx.x;
  if (index < p.count) carry_mode<R>(p, index);
}

}  // namespace ng

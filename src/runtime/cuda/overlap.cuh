// Lets a kernel start on the multiprocessors that are done with the one before it, from sm_90 on.
#pragma once

#include "core/portable.h"

namespace ng {

// Each thread of a kernel whose Launch is `early` must call wait_for_earlier_kernels() before it touches what
// those may still write or read, and before it ends.
enum class Start : uint8_t { kInTurn, kEarly };

__device__ inline void let_next_kernel_start() {
  if constexpr (NG_CAPABILITY >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

template <Start kStart = Start::kEarly>
__device__ void wait_for_earlier_kernels() {
  if constexpr (kStart == Start::kEarly && NG_CAPABILITY >= 90)
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace ng

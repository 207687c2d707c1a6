// Lets a kernel that gives each warp a row take channel-last signals of 16-bit types where they lie.
//
// A block is a team of warps on neighbouring channels, which move their tiles together through a Panel. A
// team of one warp takes a row whose samples are neighbours, and has no use for a panel.
#pragma once

#include "ops/conv/conv_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <int kWarpCount, int kVectorWidth>
struct Team {
  static constexpr int kWarps = kWarpCount;
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr bool kAlone = kWarps == 1;

  __device__ static int warp() { return kAlone ? 0 : threadIdx.x / kWarpSize; }
  __device__ static void sync() { kAlone ? __syncwarp() : __syncthreads(); }

  // The number of the first warp's span, among those of all rows in order. Blocks that run side by side take
  // neighbouring channels. The last team is moved back until it is whole, and repeats some results.
  __device__ static uint32_t first_span(const ConvExtent& extent, uint32_t block) {
    if constexpr (kAlone) return block;
    const uint32_t channels = extent.channels.value;
    const uint32_t teams = (channels + kWarps - 1) / kWarps;
    const int part = block / teams;
    const uint32_t channel = min(block % teams * kWarps, channels - kWarps);
    return (extent.spans.quotient(part) * channels + channel) * extent.spans.value +
           extent.spans.remainder(part);
  }

  // The block's shared memory, which for a team is dynamic.
  template <class Memory>
  __device__ static Memory& shared() {
    if constexpr (kAlone) {
      __shared__ Memory memory;
      return memory;
    } else {
      extern __shared__ __align__(128) char dynamic_memory[];
      return *reinterpret_cast<Memory*>(dynamic_memory);
    }
  }

  // One member of it. For a lone warp each is a variable of its own, so the compiler knows that they do not
  // overlap.
  template <auto kMember>
  __device__ static auto& shared() {
    return member<kMember>(kMember);
  }

 private:
  template <auto kMember, class Member, class Memory>
  __device__ static Member& member(Member Memory::*) {
    if constexpr (kAlone) {
      __shared__ Member variable;
      return variable;
    } else {
      return shared<Memory>().*kMember;
    }
  }
};

}  // namespace ng

// What the kernels of Hopper's pipelined attention share.
#pragma once

#include "ops/attention/sm90_params.h"
#include "runtime/cuda/overlap.cuh"
#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/wgmma.cuh"
#include "runtime/cuda/window.cuh"

namespace ng::pipelined {

inline constexpr int kWarps = 8;                       // That multiply.
inline constexpr int kSliceBytes = 16 * kWindowBytes;  // Sixteen rows of a panel.

// Two blocks of sums, times a factor for the thread's upper row and one for its lower, as mma()'s `a`.
template <class T>
__device__ Words<4> round_sixteen(const Floats<4>* sums, Floats<2> factors = {1.0F, 1.0F}) {
  Words<4> words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = sums[i / 2].values + i % 2 * 2;
    words[i] = pack_pair<T>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
  }
  return words;
}

// The copy engine's view of kRows rows of one head, from `row` on.
template <class T, int kRows>
__device__ Box<kRows> box_of(const HeadsRef& heads, int sequence, int head, int row, int64_t rows) {
  return {static_cast<const T*>(heads.first.data) + heads.offset(sequence, head, row),
          heads.first.stride * int64_t{sizeof(T)}, static_cast<int>(rows) - row};
}

template <int kRows, int kPanels>
__device__ void load_panels(const Box<kRows>& box, const Window& window,
                            char (&panels)[kPanels][kRows * kWindowBytes], Gate& gate) {
#pragma unroll
  for (int i = 0; i < kPanels; ++i) box.load(window, 64 * i, panels[i], gate);
}

// Where a warp's 16 rows of one head go.
struct Destination {
  const HeadsRef& heads;
  const Window& window;
  int sequence;
  int head;
  int row;
  int64_t rows;
};

// Rounds a warp's sums into `panels`, and starts to store them.
template <class T, int kBlocks>
__device__ void write_rows(const Floats<4> (&sums)[kBlocks], Floats<2> factors, char* panels,
                           const Destination& to) {
#pragma unroll
  for (int i = 0; i < kBlocks / 8; ++i)
    store_panel(panels + i * kSliceBytes,
                [&](int j) { return round_sixteen<T>(sums + 8 * i + 2 * j, factors); });
  publish_to_products();
  __syncwarp();
  if (lane() == 0 && to.row < to.rows) {
    const auto box = box_of<T, kWarpRows>(to.heads, to.sequence, to.head, to.row, to.rows);
#pragma unroll
    for (int i = 0; i < kBlocks / 8; ++i) box.store(to.window, 64 * i, panels + i * kSliceBytes, false);
    commit_stores();
  }
  __syncwarp();
}

// The two warpgroups take turns at something, so that each computes while the other's products run.
__device__ inline void take_turn(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kWarps * kWarpSize) : "memory");
}
__device__ inline void pass_turn(int team) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - team), "n"(kWarps * kWarpSize) : "memory");
}

// Gives kRegisters to each thread of the warps that call multiply(warp). One other thread calls load(), and
// the three warps that are left call help(0 to 2).
template <int kRegisters, class Multiply, class Load, class Help = none>
__device__ __forceinline__ void take_roles(Multiply multiply, Load load, Help help = {}) {
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
    multiply(warp);
    if (lane() == 0) wait_for_stores();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(504 - 2 * kRegisters));
    if constexpr (kPresent<Help>) {
      if (warp > kWarps) return help(warp - kWarps - 1);
    }
    if (threadIdx.x == kWarps * kWarpSize) load();
  }
}

}  // namespace ng::pipelined

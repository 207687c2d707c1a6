// The ending of Hopper's product that rounds a tile into shared memory, where the multiplying warps then work
// on it as a crew. The tile's last two stages lend the memory, so the ring keeps its depth, and the other two
// already fill for the next tile.
//
// A task is that work. It has begin(), take(work, halves) and end(). Before take() reads, it calls
// sync_crew().
#pragma once

#include "ops/grouped/grouped_gemm_multiplier.cuh"

namespace ng::grouped {

inline constexpr int kCrewThreads = kMultiplyingWarps * kWarpSize;

__device__ inline void sync_crew() { asm volatile("bar.sync 1, %0;" ::"n"(kCrewThreads) : "memory"); }

// A tile's two halves of 128x128 rounded sums, each as two panels.
struct Halves {
  char* first;
  int apart;  // In bytes.

  __device__ char* panel(int half, int index) const {
    return first + half * apart + index * kTileRows * kWindowBytes;
  }
  template <class T>
  __device__ Packed<T, 8> run(int half, uint32_t row, uint32_t col) const {
    return load<T, 8>(chunk_at(panel(half, col / 64), row, col / 8 % 8), 0);
  }
};

// With kStores, the rounded sums are also written out.
template <class C, class Task, bool kStores>
struct WorkedResults {
  static constexpr int kHeldStages = 2;

  const GroupedGemmParams& p;
  const Window& window;
  Shared<C>& shared;
  Task task;

  __device__ void begin() { task.begin(); }
  __device__ void end() { task.end(); }

  __device__ void take(const Work& announced, const Floats<4>* sums, int warp, Turn next) {
    const Work work = announced;
    const auto held = [&](int half) { return shared.stages[Turn{next.count - 2 + half}.stage()].b; };
    const Halves halves{held(0), static_cast<int>(held(1) - held(0))};
    sync_crew();  // The other warpgroup has read the stages.
#pragma unroll
    for (int half = 0; half < 2; ++half) put(work, sums + half * kHalf / 8, warp, halves, half);
    task.take(work, halves);
    if (kStores && lane() == 0) wait_for_stores();
    publish_to_products();  // The copy engine writes the stages next.
    __syncwarp();
  }

 private:
  // Rounds this warp's rows of one half, and starts to store them.
  __device__ void put(const Work& work, const Floats<4>* sums, int warp, const Halves& halves,
                      int half) const {
    const int col = C::col_of_half(work.col, half, p.n);
    const auto rows_of = [&](int panel) { return halves.panel(half, panel) + warp * kOutBox * kWindowBytes; };
#pragma unroll
    for (int n = 0; n < 2; ++n)
      fill_panel<C>(p, rows_of(n), sums + n * kPanelCols<C> / 8, work.factor, 0, col + n * kPanelCols<C>);
    if constexpr (kStores) {
      publish_to_products();
      __syncwarp();
      const int rows = work.rows - warp * kOutBox;
      if (lane() == 0 && rows > 0 && col < p.n) {
        const Box<kOutBox> box(work.out + warp * kOutBox * p.out_stride, p.out_stride, rows);
#pragma unroll
        for (int n = 0; n < 2; ++n) box.store(window, col + n * kPanelCols<C>, rows_of(n), false);
        commit_stores();
      }
      __syncwarp();
    }
  }
};

// The body of a kernel.
template <class C, bool kStores, class Task>
__device__ __forceinline__ void multiply_for(const Task& task, const HopperParams& hopper,
                                             const GroupedGemmParams& p) {
  Shared<C>& shared = Shared<C>::of_block();
  take_roles<C>(hopper, p, none{}, shared, WorkedResults<C, Task, kStores>{p, hopper.out, shared, task});
}

}  // namespace ng::grouped

// The warps of Hopper's grouped product that multiply, and the roles of all.
//
// An ending says what becomes of a tile's sums. It has:
//   kHeldStages                    the tile's last stages, which take() may use as its own memory. If there
//                                  are any, all multiplying warps call it, even those without rows
//   begin(), end()                 the multiplying warps call before their first tile and after their last
//   take(work, sums, warp, next)   `next` is the turn after the tile's last
#pragma once

#include "ops/grouped/grouped_gemm_loader.cuh"
#include "ops/grouped/grouped_gemm_promoter.cuh"
#include "ops/grouped/grouped_gemm_results.cuh"
#include "ops/grouped/grouped_gemm_schedule.cuh"
#include "runtime/cuda/overlap.cuh"

namespace ng::grouped {

constexpr int kTeamRows = 64;               // A warpgroup's.
constexpr int kSlices = kWindowBytes / 32;  // The instructions that cover a stage's part of the sum.

// One warp's 16 rows of the tiles.
template <class C, class Ending>
class Multiplier {
 public:
  __device__ Multiplier(Shared<C>& shared, int warp, Ending& ending)
      : shared_(shared), warp_(warp), ending_(ending) {}

  __device__ void run() {
    ending_.begin();
    for (uint32_t taken = 0;; shared_.work_read[taken++ % kWorks].arrive()) {
      wait_for(turn_);
      const Work& work = shared_.work[taken % kWorks];
      // Shuffles tell the compiler that these are uniform.
      const int steps = __shfl_sync(kWholeWarp, work.steps, 0);
      if (steps == 0) break;
      if (__shfl_sync(kWholeWarp, work.rows, 0) <= (kHeld > 0 ? 0 : first_row())) {
        pass_over(steps);
        continue;
      }
      Floats<4> sums[kTileCols / 8];
      if constexpr (C::kSums == Sums::kWhole) {
        multiply_whole(sums, steps);
      } else {
        multiply_promoting(sums, steps);
      }
      ending_.take(work, sums, warp_, turn_);
#pragma unroll
      for (int held = kHeld; held > 0; --held) release({turn_.count - held});
    }
    ending_.end();
    if (lane() == 0) wait_for_stores();
  }

 private:
  using A = C::A;
  using B = C::B;
  static constexpr int kHeld = Ending::kHeldStages;

  __device__ int first_row() const { return warp_ / 4 * kTeamRows; }  // Of the warpgroup.
  __device__ void wait_for(Turn turn) { shared_.filled[turn.stage()].wait(turn.parity()); }
  __device__ void release(Turn turn) {
    Gate& emptied = shared_.emptied[turn.stage()];
    if constexpr (C::kScaled) {  // Each thread has loaded scales, and so speaks for itself in its own block.
      emptied.arrive();
      if (lane() == 0) emptied.arrive_in(1 - blockIdx.x % kCluster);
    } else if (lane() < kCluster) {
      emptied.arrive_in(lane());
    }
  }

  // Releases the stage of a tile's `step`, unless the ending is to have it.
  __device__ void finish_step(Turn turn, int step, int steps) {
    if (kHeld == 0 || step < steps - kHeld) release(turn);
  }

  __device__ Panels panels_of_a() const {
    return {shared_.stages[turn_.stage()].a + first_row() * kWindowBytes, kSumBox * kWindowBytes};
  }
  __device__ Panels panels_of_b() const { return {shared_.stages[turn_.stage()].b, kSumBox * kWindowBytes}; }

  __device__ void pass_over(int steps) {
    for (int step = 0; step < steps; ++step, ++turn_.count) {
      wait_for(turn_);
      __syncwarp();
      release(turn_);
    }
  }

  __device__ void multiply_whole(Floats<4> (&sums)[kTileCols / 8], int steps) {
    constexpr int kTransposedSlice = 16 * kWindowBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_.count) {
      wait_for(turn_);
      const Panels a = panels_of_a();
      const Panels b = panels_of_b();
      open_products();
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        wgmma_wide<A, B, C::kTransposedA, C::kTransposedB>(
            sums, a.at(i * (C::kTransposedA ? kTransposedSlice : 32)),
            b.at(i * (C::kTransposedB ? kTransposedSlice : 32)), step > 0 || i > 0);
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) finish_step({turn_.count - 1}, step - 1, steps);
    }
    wait_for_products();
    if constexpr (kHeld == 0) release({turn_.count - 1});
    pin_all(sums);
  }

  // There are registers for half of the columns' partial sums. While this warpgroup adds those up, the tensor
  // cores serve the other.
  __device__ void multiply_promoting(Floats<4> (&sums)[kTileCols / 8], int steps) {
#pragma unroll
    for (Floats<4>& block : sums) block = {};
    Promoter<C> promoter(shared_.scales[turn_.stage()], warp_);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_.count) {
      const Panels a = panels_of_a();
      const Panels b = panels_of_b();
      const Turn next{turn_.count + (step + 1 < steps ? 1 : 0)};
      promoter.begin_step();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Floats<4> part[kHalf / 8];
        const int first = half * kHalf * kWindowBytes;
        open_products();
        wgmma_fp8<A, B, kHalf, false>(part, a.at(0), b.at(first));
#pragma unroll
        for (int i = 1; i < kSlices; ++i)
          wgmma_fp8<A, B, kHalf, true>(part, a.at(32 * i), b.at(first + 32 * i));
        commit_products();
        if (half == 1) {  // The gap between products limits the speed, so these run beside one.
          if (step + 1 < steps) wait_for(next);
          promoter.read_lines(shared_.scales[next.stage()]);
        }
        wait_for_products();
        pin_all(part);
        if (half == 1 && !C::kByColumn) finish_step(turn_, step, steps);
        promoter.add(sums + half * kHalf / 8, part, half, shared_.scales[turn_.stage()],
                     shared_.scales[next.stage()]);
        if (half == 1 && C::kByColumn) finish_step(turn_, step, steps);
      }
    }
  }

  Shared<C>& shared_;
  int warp_;
  Ending& ending_;
  Turn turn_;
};

// The body of a kernel with clusters of kCluster blocks, of kThreads threads each.
template <class C, class Ending, class List>
__device__ __forceinline__ void take_roles(const HopperParams& hopper, const GroupedGemmParams& p,
                                           const List& list, Shared<C>& shared, Ending ending) {
  static_assert(sizeof(Shared<C>) <= kSharedBytes);
  static_assert(kThreads == (kMultiplyingWarps + 2 + kClearingWarps) * kWarpSize);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].reset(C::kScaled ? 1 + kWarpSize : 1);
    shared.emptied[threadIdx.x].reset((C::kScaled ? 1 + kWarpSize : kCluster) * kMultiplyingWarps);
  }
  if (threadIdx.x < kWorks) shared.work_read[threadIdx.x].reset(kMultiplyingWarps * kWarpSize);
  if (threadIdx.x == 0) {
    shared.job_sent.reset(1);
    shared.job_taken.reset(kCluster);
  }
  sync_cluster();
  if (hopper.overlap != Overlap::kFollows) wait_for_earlier_kernels();
  if (hopper.overlap == Overlap::kLeads) let_next_kernel_start();

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kMultiplyingWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Multiplier<C, Ending>(shared, warp, ending).run();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kMultiplyingWarps) {
      Loader<C>(p, hopper, shared).run();
    } else if (warp == kMultiplyingWarps + 1) {
      if (blockIdx.x % kCluster == 0) find_jobs<C>(hopper, p, list, shared);
    } else {
      clear_the_rest<C>(p, list, warp - kMultiplyingWarps - 2);
    }
  }
  sync_cluster();  // The other block may still arrive at this one's gates.
  if (hopper.overlap == Overlap::kFollows) wait_for_earlier_kernels();
}

}  // namespace ng::grouped

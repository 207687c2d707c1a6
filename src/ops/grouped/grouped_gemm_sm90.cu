// The grouped product on Hopper, for FP8 with a scale for each group or for blocks of 128, BF16 and FP16.
//
// Algorithm: a block stays on its multiprocessor and takes 128x256 tiles of any group in turn. One warp finds
//   them, and has the copy engine fill a ring of four stages with 128 bytes of the sum each, across the ends
//   of tiles. Two warpgroups multiply 64 rows each. A warp's results leave through panels of its own, so
//   warps never wait for each other. Where a cluster's two tiles have the same columns, each block loads half
//   of b for both: L2 could not feed the tensor cores otherwise.
// Traffic: operands come from memory about once for each band of the schedule, and out is written once.
// Limits: rows are aligned to 16 bytes, and only 16-bit operands may be transposed. Each element of out has
//   one writer and one order of summation.
#include "ops/grouped/grouped_gemm_loader.cuh"
#include "ops/grouped/grouped_gemm_results.cuh"

namespace ng::grouped {

constexpr int kTeamRows = 64;               // A warpgroup's.
constexpr int kSlices = kWindowBytes / 32;  // The instructions that cover a stage's part of the sum.

// One warp's 16 rows of the tiles.
template <class C>
class Multiplier {
 public:
  __device__ Multiplier(const GroupedGemmParams& p, const Window& out, Shared<C>& shared, int warp)
      : shared_(shared), warp_(warp), results_(p, out, shared, warp) {}

  __device__ void run() {
    for (uint32_t taken = 0;; ++taken) {
      wait_for(turn_);
      const Work& work = shared_.work[taken % (2 * kStages)];
      // Shuffles tell the compiler that these are uniform.
      const int steps = __shfl_sync(kWholeWarp, work.steps, 0);
      if (steps == 0) break;
      if (__shfl_sync(kWholeWarp, work.rows, 0) <= first_row()) {
        pass_over(steps);
        continue;
      }
      Floats<4> sums[kTileCols / 8];
      if constexpr (C::kSums == Sums::kWhole) {
        multiply_whole(sums, steps);
      } else {
        multiply_promoting(sums, steps);
      }
      results_.write(work, sums);
    }
    if (lane() == 0) wait_for_stores();
  }

 private:
  using A = C::A;
  using B = C::B;

  __device__ int first_row() const { return warp_ / 4 * kTeamRows; }  // Of the warpgroup.
  __device__ void wait_for(Turn turn) { shared_.filled[turn.stage()].wait(turn.parity()); }
  __device__ void release(Turn turn) {
    if (lane() < kCluster) shared_.emptied[turn.stage()].arrive_in(lane());
  }

  __device__ Panels panels_of_a() const {
    return {shared_.stages[turn_.stage()].a + first_row() * kWindowBytes, kSumBox * kWindowBytes};
  }
  __device__ Panels panels_of_b() const { return {shared_.stages[turn_.stage()].b, kSumBox * kWindowBytes}; }

  template <int N>
  __device__ static void pin_all(Floats<4> (&sums)[N]) {
#pragma unroll
    for (int i = 0; i < 4 * N; ++i) pin(sums[i / 4][i % 4]);
  }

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
      if (step > 0) release({turn_.count - 1});
    }
    wait_for_products();
    release({turn_.count - 1});
    pin_all(sums);
  }

  // There are registers for half of the columns' partial sums. While this warpgroup adds those up, the tensor
  // cores serve the other.
  __device__ void multiply_promoting(Floats<4> (&sums)[kTileCols / 8], int steps) {
#pragma unroll
    for (Floats<4>& block : sums) block = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_.count) {
      const Panels a = panels_of_a();
      const Panels b = panels_of_b();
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
        // The gap between products limits the speed, so the wait for the next stage runs beside this one.
        if (half == 1 && step + 1 < steps) wait_for({turn_.count + 1});
        promote(sums + half * kHalf / 8, part, half);
      }
    }
  }

  // Waits for a half's partial sums and adds them to `sums`. The second half releases the stage.
  __device__ void promote(Floats<4>* sums, Floats<4> (&part)[kHalf / 8], int half) {
    constexpr bool kRuns = C::kSums == Sums::kRuns;
    constexpr int kVectors = kHalf / 16;  // Of the columns' scales.
    constexpr int kEarly = 4;             // There are registers to read so many while the product runs.
    const auto& scales = shared_.scales[turn_.stage()];
    float of_rows[2] = {1.0F, 1.0F};
    if constexpr (C::kScaled) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        of_rows[i] = scales.a[warp_ * 16 + 8 * i + lane() / 4] * (kRuns ? 1.0F : scales.b[half]);
        pin(of_rows[i]);
      }
    }
    Floats<4> of_cols[kVectors];
    const auto read_scales = [&](int n) {
      if (kRuns && n < kVectors)
        of_cols[n] = unpack(load<float, 4>(scales.b, half * kHalf + 16 * n + lane() % 4 * 4));
    };
#pragma unroll
    for (int n = 0; n < kEarly; ++n) read_scales(n);
    wait_for_products();
    pin_all(part);
    if (half == 1 && !kRuns) release(turn_);
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      read_scales(n + kEarly);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float of_row = of_rows[i / 2 % 2];
        float& sum = sums[2 * n + i / 4][i % 4];
        sum = fmaf(part[2 * n + i / 4][i % 4], kRuns ? of_row * of_cols[n][i / 4 * 2 + i % 2] : of_row, sum);
        pin(sum);
      }
    }
    if (half == 1 && kRuns) {
      __syncwarp();
      release(turn_);
    }
  }

  Shared<C>& shared_;
  int warp_;
  ResultWriter<C> results_;
  Turn turn_;
};

template <class C, class List>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    multiply(const __grid_constant__ Windows windows, const __grid_constant__ GroupedGemmParams p,
             const __grid_constant__ List list) {
  static_assert(sizeof(Shared<C>) <= kSharedBytes);
  static_assert(kThreads == (kMultiplyingWarps + 1 + kClearingWarps) * kWarpSize);
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].reset(C::kScaled ? 1 + kWarpSize : 1);
    shared.emptied[threadIdx.x].reset(kCluster * kMultiplyingWarps);
  }
  sync_cluster();

  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < kMultiplyingWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    Multiplier<C>(p, windows.out, shared, warp).run();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == kMultiplyingWarps) {
      Loader<C>(p, windows, shared).run(list);
    } else {
      clear_the_rest<C>(p, list, warp - kMultiplyingWarps - 1);
    }
  }
  sync_cluster();  // The other block may still arrive at this one's gates.
}

}  // namespace ng::grouped

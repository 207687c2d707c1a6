// The warp of Hopper's grouped product that fills the stages.
#pragma once

#include "ops/grouped/grouped_gemm_stages.cuh"
#include "runtime/cuda/wgmma.cuh"

namespace ng::grouped {

// Loads up to 128 lines of an operand, one stage after another. A box that would hold none is left out: what
// its panel holds instead only reaches results that are not written.
template <class C, bool kTransposed>
struct LineLoader {
  static constexpr int kBoxLines = kTransposed ? C::kStep : kLineBox;

  const Window& window;
  const char* matrix;
  int64_t stride;
  int line;
  int lines;
  int k;

  __device__ int bytes() const {
    return (min(max(lines, 0), kLineBox) + kBoxLines - 1) / kBoxLines * kBoxLines * kWindowBytes;
  }

  __device__ void load(int step, char* panels, Gate& gate, bool for_both) const {
    const auto copy = [&](const auto& box, int col, char* panel) {
      for_both ? box.load_for_both(window, col, panel, gate) : box.load(window, col, panel, gate);
    };
    if (lines <= 0) return;
    if constexpr (kTransposed) {
      const Box<kSumBox> box(matrix + step * kSumBox * stride, stride, k - step * kSumBox);
      copy(box, line, panels);
      if (lines > kBoxLines) copy(box, line + kBoxLines, panels + kBoxLines * kWindowBytes);
    } else {
      copy(Box<kLineBox>(matrix + line * stride, stride, lines), step * C::kStep, panels);
    }
  }
};

// Copies the scales of kCount lines that are `apart`, one block after another, with zeros from `lines` on.
template <int kCount>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const GroupedSide& side, const float* first, int lines, int apart)
      : side_(side), own_(first + offset_of(lane() * apart)), left_(lines - lane() * apart), apart_(apart) {}

  __device__ void load_next(float* own_place) {
#pragma unroll
    for (int base = 0; base < kCount; base += kWarpSize) {
      if (kCount >= kWarpSize || lane() < kCount)
        copy_async<4>(own_place + base, own_ + offset_of(base * apart_), base * apart_ < left_);
    }
    own_ += side_.block_stride;
  }

 private:
  __device__ int64_t offset_of(int line) const { return (line >> side_.height_bits) * side_.line_stride; }

  const GroupedSide& side_;
  const float* own_;
  int left_;  // The lines from this lane's first on.
  int apart_;
};

template <class C>
class Loader {
 public:
  __device__ Loader(const GroupedGemmParams& p, const HopperParams& hopper, Shared<C>& shared)
      : p_(p), hopper_(hopper), shared_(shared) {}

  __device__ void run() {
    for (;;) {
      if (lane() == 0) shared_.job_sent.arrive_and_expect(sizeof(Job));
      shared_.job_sent.wait(taken_ % 2);
      const Job job = shared_.job;
      if (job.work.steps == 0) break;
      load(job);
    }
    announce({});
    Gate& filled = claim_stage();
    if (lane() == 0) filled.arrive();
    if constexpr (C::kScaled) filled.arrive_after_copies();
  }

 private:
  static constexpr int kFindingSteps = 8;  // They outlast the finding of a job.

  // The next stage's gate makes it visible.
  __device__ void announce(const Work& work) {
    shared_.work_read[taken_ % kWorks].wait(taken_ / kWorks % 2 ^ 1);
    if (lane() == 0) shared_.work[taken_ % kWorks] = work;
    ++taken_;
  }

  __device__ Gate& claim_stage() {
    shared_.emptied[turn_.stage()].wait(turn_.parity() ^ 1);
    return shared_.filled[turn_.stage()];
  }

  __device__ void load(const Job& job) {
    announce(job.work);
    const int rank = blockIdx.x % kCluster;
    const auto col = [&](int half) { return C::col_of_half(job.work.col, half, p_.n); };
    const LineLoader<C, C::kTransposedA> a{hopper_.a, job.a, p_.a.stride, job.work.row, job.work.rows, job.k};
    const auto b = [&](int half) {
      return LineLoader<C, C::kTransposedB>{hopper_.b,        job.b, p_.b.stride, col(half),
                                            p_.n - col(half), job.k};
    };
    ScaleLoader<kTileRows> a_scales(p_.a, job.a_scales, job.work.rows, 1);
    ScaleLoader<C::kScalesOfB> b_scales(p_.b, job.b_scales, p_.n - col(0),
                                        C::kByColumn ? 1 : col(1) - col(0));
    __syncwarp();
    const int bytes = a.bytes() + b(0).bytes() + b(1).bytes();
#pragma unroll 1
    for (int step = 0; step < job.work.steps; ++step, ++turn_.count) {
      auto& stage = shared_.stages[turn_.stage()];
      Gate& filled = claim_stage();
      if (lane() == 0) {
        filled.arrive_and_expect(bytes);
        b(rank).load(step, stage.b + rank * kHalf * kWindowBytes, filled, job.shares_b);
        a.load(step, stage.a, filled, false);
        if (!job.shares_b) b(1 - rank).load(step, stage.b + (1 - rank) * kHalf * kWindowBytes, filled, false);
      }
      if constexpr (C::kScaled) {
        auto& scales = shared_.scales[turn_.stage()];
        a_scales.load_next(scales.a + lane());
        b_scales.load_next(scales.b + place_of_column(lane()));
        filled.arrive_after_copies();
      }
      // Late, since a tile that is taken cannot go to a cluster that finishes sooner.
      if (step == max(job.work.steps - kFindingSteps, 0) && lane() == 0) shared_.job_taken.arrive_in(0);
      __syncwarp();
    }
  }

  const GroupedGemmParams& p_;
  const HopperParams& hopper_;
  Shared<C>& shared_;
  Turn turn_;
  uint32_t taken_ = 0;
};

}  // namespace ng::grouped

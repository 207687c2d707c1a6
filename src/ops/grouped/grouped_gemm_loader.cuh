// The warp of Hopper's grouped product that finds the tiles and fills the stages.
#pragma once

#include "ops/grouped/grouped_gemm_schedule.cuh"
#include "ops/grouped/grouped_gemm_stages.cuh"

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

// Copies the scales of kCount lines that are kApart apart, one block after another, with zeros from `lines`
// on.
template <int kCount, int kApart>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const GroupedSide& side, const float* first, int lines)
      : side_(side), own_(first + (lane() * kApart >> side.height_bits) * side.line_stride), lines_(lines) {}

  __device__ void load_next(float* own_place) {
    const float* scale = own_;
#pragma unroll
    for (int base = 0; base < kCount; base += kWarpSize) {
      if (kCount >= kWarpSize || lane() < kCount)
        copy_async<4>(own_place + base, scale, (base + lane()) * kApart < lines_);
      scale +=
          side_.height_bits > 0 ? 0 : kWarpSize * side_.line_stride;  // Several rounds stay in one square.
    }
    own_ += side_.block_stride;
  }

 private:
  const GroupedSide& side_;
  const float* own_;
  int lines_;
};

// All that the loads of a tile need.
struct Job {
  Work work;  // Without steps if there is nothing to multiply.
  const char* a;
  const char* b;
  const float* a_scales;
  const float* b_scales;
  int row;
  int k;
  int shares_b;

  template <class C, class List>
  __device__ static Job of(const GroupedGemmParams& p, const List& list,
                           const Schedule<C::kOverRows>& schedule, uint32_t index) {
    if (!schedule.reaches(index)) return {};
    const Tile tile = schedule[index];
    const Tile other = schedule[index ^ 1];
    const Group& g = tile.group;
    char* out = p.out_of(g, list);
    if (C::kOverRows && out == nullptr) return {};
    const int k = C::kOverRows ? p.k_of(g) : p.k;
    return {{out + tile.row * p.out_stride, g.index, tile.col, tile.rows, (k + C::kStep - 1) / C::kStep,
             p.factor(g)},
            p.a.steps.into(p.a.data, g),
            p.b_of(g, list),
            p.a.scales_of(g, tile.row),
            p.b.scales_of(g, tile.col),
            tile.row,
            k,
            g.index == other.group.index && tile.col == other.col};
  }

  __device__ Job in_lane(int source) const {
    const auto from = [&]<class T>(T value) {
      if constexpr (sizeof(T) == 8) {
        return reinterpret_cast<T>(__shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(value), source));
      } else {
        return __shfl_sync(kWholeWarp, value, source);
      }
    };
    return {{from(work.out), from(work.group), from(work.col), from(work.rows), from(work.steps),
             from(work.factor)},
            from(a),
            from(b),
            from(a_scales),
            from(b_scales),
            from(row),
            from(k),
            from(shares_b)};
  }
};

template <class C>
class Loader {
 public:
  __device__ Loader(const GroupedGemmParams& p, const Windows& windows, Shared<C>& shared)
      : p_(p), windows_(windows), shared_(shared) {}

  // Finding a tile takes about as long as the ring lasts, so the lanes find 32 at once.
  template <class List>
  __device__ void run(const List& list) {
    const Schedule<C::kOverRows> schedule(p_);
    for (uint32_t first = blockIdx.x; schedule.reaches(first); first += kWarpSize * gridDim.x) {
      const Job own = Job::of<C>(p_, list, schedule, first + lane() * gridDim.x);
      for (uint32_t left = __ballot_sync(kWholeWarp, own.work.steps > 0); left != 0; left &= left - 1)
        load(own.in_lane(__ffs(left) - 1));
    }
    announce({});
    Gate& filled = claim_stage();
    if (lane() == 0) filled.arrive();
    if constexpr (C::kScaled) filled.arrive_after_copies();
  }

 private:
  // The next stage's gate makes it visible.
  __device__ void announce(const Work& work) {
    if (lane() == 0) shared_.work[taken_ % (2 * kStages)] = work;
    ++taken_;
  }

  __device__ Gate& claim_stage() {
    shared_.emptied[turn_.stage()].wait(turn_.parity() ^ 1);
    return shared_.filled[turn_.stage()];
  }

  __device__ void load(const Job& job) {
    announce(job.work);
    const int rank = blockIdx.x % kCluster;
    const int cols = p_.n - job.work.col;
    const LineLoader<C, C::kTransposedA> a{windows_.a, job.a, p_.a.stride, job.row, job.work.rows, job.k};
    const auto b = [&](int half) {
      return LineLoader<C, C::kTransposedB>{
          windows_.b, job.b, p_.b.stride, job.work.col + half * kHalf, cols - half * kHalf, job.k};
    };
    ScaleLoader<kTileRows, 1> a_scales(p_.a, job.a_scales, job.work.rows);
    ScaleLoader<C::kScalesOfB, kTileCols / C::kScalesOfB> b_scales(p_.b, job.b_scales, cols);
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
        b_scales.load_next(scales.b + place_of_scale(lane()));
        filled.arrive_after_copies();
      }
      __syncwarp();
    }
  }

  const GroupedGemmParams& p_;
  const Windows& windows_;
  Shared<C>& shared_;
  Turn turn_;
  uint32_t taken_ = 0;
};

}  // namespace ng::grouped

// The grouped product on Hopper, for FP8 with a scale for each group or for blocks of 128, BF16 and FP16.
//
// Algorithm: a block stays on its multiprocessor and takes 128x256 tiles of any group in turn. One warp finds
//   them, and has the copy engine fill a ring of four stages with 128 bytes of the sum each, across the ends
//   of tiles. Two warpgroups multiply 64 rows each. A warp's results leave through panels of its own, so
//   warps never wait for each other. Where a cluster's two tiles have the same columns, each block loads half
//   of b for both: L2 could not feed the tensor cores otherwise.
// Traffic: operands come from memory about once for each band of the schedule, and out is written once.
// Limits: rows are aligned to 16 bytes, and only 16-bit operands may be transposed. Each element of out has
// one
//   writer and one order of summation.
#include "ops/grouped/grouped_gemm_schedule.cuh"
#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/wgmma.cuh"
#include "runtime/cuda/window.cuh"

namespace ng::grouped {

template <class AType, class BType, class OutType, Sums sums, bool transposed_a, bool transposed_b,
          bool over_rows, int tune = 0>
struct Config {
  using A = AType;
  using B = BType;
  using Out = OutType;
  static constexpr int kTune = tune;
  static constexpr Sums kSums = sums;
  static constexpr bool kTransposedA = transposed_a;
  static constexpr bool kTransposedB = transposed_b;
  static constexpr bool kOverRows = over_rows;
  static constexpr bool kScaled = sums == Sums::kSquares || sums == Sums::kRuns;
  static constexpr int kStep = kWindowBytes / sizeof(A);  // Elements of the sum in a stage.
  static constexpr int kScalesOfB = sums == Sums::kRuns ? kTileCols : kTileCols / kScaleBlock;
  static constexpr int kOutPanels = sums == Sums::kRuns ? 1 : 2;  // A warp's; b's scales take the room.
};

constexpr int kStages = 4;
constexpr int kTeamThreads = 128;  // A warpgroup.
constexpr int kTeamRows = 64;
constexpr int kMultiplyingWarps = 8;
constexpr int kHalf = kTileCols / 2;
constexpr int kSlices = kWindowBytes / 32;  // The instructions that cover a stage's part of the sum.

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// What the loading warp tells the others of a tile.
struct Work {
  char* out;  // The tile's first row.
  int group;
  int col;
  int rows;
  int steps;  // Zero ends the kernel.
  float factor;
};

template <class C>
struct Shared {
  struct Stage {
    char a[kTileRows * kWindowBytes];
    char b[kTileCols * kWindowBytes];
  };
  struct Scales {
    float a[kTileRows];
    float b[C::kScalesOfB];
  };

  Stage stages[kStages];
  char results[kMultiplyingWarps][C::kOutPanels][kOutBox * kWindowBytes];
  Scales scales[kStages];
  Work work[2 * kStages];  // A tile takes at least one stage, which bounds how far the loads run ahead.
  Gate filled[kStages];
  Gate emptied[kStages];
};

// A place in the ring of stages.
struct Turn {
  uint32_t count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
};

// Loads 128 lines of an operand, one stage after another.
template <class C, bool kTransposed>
class LineLoader {
 public:
  __device__ LineLoader(const Window& window, const char* matrix, int64_t stride, int line, int lines, int k)
      : window_(window),
        matrix_(kTransposed ? matrix : matrix + line * stride),
        stride_(stride),
        line_(line),
        extent_(kTransposed ? k : lines) {}

  __device__ void load(int step, char* panels, Gate& gate, bool for_both) const {
    const auto copy = [&](const auto& box, int col, char* panel) {
      for_both ? box.load_for_both(window_, col, panel, gate) : box.load(window_, col, panel, gate);
    };
    if constexpr (kTransposed) {
      const Box<kSumBox> box(matrix_ + step * kSumBox * stride_, stride_, extent_ - step * kSumBox);
      copy(box, line_, panels);
      copy(box, line_ + C::kStep, panels + kSumBox * kWindowBytes);
    } else {
      copy(Box<kLineBox>(matrix_, stride_, extent_), step * C::kStep, panels);
    }
  }

 private:
  const Window& window_;
  const char* matrix_;
  int64_t stride_;
  int line_;
  int extent_;
};

// Starts to copy one block's scales of kCount lines that are kApart apart, with zeros from `lines` on.
template <int kCount, int kApart>
__device__ void copy_scales(const GroupedSide& side, const float* first, int lines, float* scales) {
#pragma unroll
  for (int base = 0; base < kCount; base += kWarpSize) {
    const int i = base + lane();
    const bool inside = i * kApart < lines;
    const float* scale = first + (inside ? i * kApart >> side.height_bits : 0) * side.line_stride;
    if (kCount >= kWarpSize || i < kCount) copy_async<4>(scales + i, scale, inside);
  }
}

// All that the loads of a tile need.
struct Job {
  Work work;  // Without steps if the tile is skipped.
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
    // An empty sum takes one step, with boxes that hold nothing.
    const int k = C::kOverRows ? p.k_of(g) : p.k;
    return {{out + tile.row * p.out_stride, g.index, tile.col, tile.rows,
             max(1, (k + C::kStep - 1) / C::kStep), k == 0 ? 0.0F : p.factor(g)},
            p.a.steps.into(p.a.data, g),
            p.b_of(g, list),
            C::kScaled && k > 0 ? p.a.scales_of(g, tile.row) : p.a.scales,
            C::kScaled && k > 0 ? p.b.scales_of(g, tile.col) : p.b.scales,
            tile.row,
            C::kOverRows ? k : p.k,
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

// The warp that fills the stages.
template <class C>
class Loader {
 public:
  __device__ Loader(const GroupedGemmParams& p, const Windows& windows, Shared<C>& shared)
      : p_(p), windows_(windows), shared_(shared) {}

  // Finding a tile takes longer than the ring lasts, so the lanes find 32 at once.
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
    if (lane() == 0) filled.arrive_and_expect(0);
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

  __device__ void load(Job job) {
    announce(job.work);
    const int rank = blockIdx.x % kCluster;
    const int rows = job.k == 0 ? 0 : job.work.rows;
    const int cols = job.k == 0 ? 0 : p_.n - job.work.col;
    const LineLoader<C, C::kTransposedA> a(windows_.a, job.a, p_.a.stride, job.row, rows, job.k);
    const auto half_of_b = [&](int half) {
      return LineLoader<C, C::kTransposedB>(windows_.b, job.b, p_.b.stride, job.work.col + half * kHalf,
                                            cols - half * kHalf, job.k);
    };
    const auto own_b = half_of_b(rank);
#pragma unroll 1
    for (int step = 0; step < job.work.steps; ++step, ++turn_.count) {
      auto& stage = shared_.stages[turn_.stage()];
      Gate& filled = claim_stage();
      if (lane() == 0) {
        filled.arrive_and_expect(sizeof(stage));
        own_b.load(step, stage.b + rank * kHalf * kWindowBytes, filled, job.shares_b);
        a.load(step, stage.a, filled, false);
        if (!job.shares_b)
          half_of_b(1 - rank).load(step, stage.b + (1 - rank) * kHalf * kWindowBytes, filled, false);
      }
      if constexpr (C::kScaled) {
        auto& scales = shared_.scales[turn_.stage()];
        copy_scales<kTileRows, 1>(p_.a, job.a_scales, rows, scales.a);
        copy_scales<C::kScalesOfB, kTileCols / C::kScalesOfB>(p_.b, job.b_scales, cols, scales.b);
        filled.arrive_after_copies();
        job.a_scales += p_.a.block_stride;
        job.b_scales += p_.b.block_stride;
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

// Zeroes the rows that belong to no group. `thread` is one of `threads` in each block.
template <class Out>
__device__ void clear_left_over(const GroupedGemmParams& p, int thread, int threads) {
  const Group rest = p.groups.left_over();
  for (int64_t row = blockIdx.x; row < rest.rows; row += gridDim.x) {
    auto* vectors = reinterpret_cast<uint4*>(p.out + (rest.first_row + row) * p.out_stride);
    for (int i = thread; i < p.n / (16 / sizeof(Out)); i += threads) vectors[i] = {};
  }
}

// One warp's 16 rows of the tiles.
template <class C>
class Multiplier {
 public:
  __device__ Multiplier(Shared<C>& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ void run(const GroupedGemmParams& p, const Window& out) {
    if ((C::kTune & 2) && warp_ >= 4) asm volatile("bar.arrive 1, 256;" ::: "memory");
    for (uint32_t taken = 0;; ++taken) {
      wait_for_stage();
      if ((C::kTune & 4) && warp_ >= 4 && taken == 0) {
        const long long start = clock64();
        while (clock64() - start < 1200) {
        }
      }
      const Work& work = shared_.work[taken % (2 * kStages)];
      const int steps = __shfl_sync(kWholeWarp, work.steps, 0);
      if (steps == 0) break;
      if (!(C::kTune & 2) && __shfl_sync(kWholeWarp, work.rows, 0) <= first_row()) {
        for (int step = 0; step < steps; ++step, ++turn_.count) {
          wait_for_stage();
          __syncwarp();
          release(turn_);
        }
        continue;
      }
      Floats<4> sums[kTileCols / 8];
      if constexpr (C::kSums == Sums::kWhole) {
        multiply_whole(sums, steps);
      } else {
        multiply_promoting(sums, steps);
      }
      write(p, out, work, sums);
    }
    if ((C::kTune & 2) && warp_ < 4) asm volatile("bar.sync 1, 256;" ::: "memory");
    if (lane() == 0) wait_for_stores();
  }

 private:
  using A = C::A;
  using B = C::B;
  using Out = C::Out;

  __device__ int first_row() const { return warp_ / 4 * kTeamRows; }  // Of the warpgroup.
  __device__ void wait_for_stage() { shared_.filled[turn_.stage()].wait(turn_.parity()); }
  // Either block may write a stage, so both must know that it is free.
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

  __device__ void multiply_whole(Floats<4> (&sums)[kTileCols / 8], int steps) {
    constexpr int kTransposedSlice = 16 * kWindowBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_.count) {
      wait_for_stage();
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
      wait_for_stage();
      const Panels a = panels_of_a();
      const Panels b = panels_of_b();
      Blocks<4> own[kSlices];
      if constexpr (C::kTune & 1) {
        const char* row = shared_.stages[turn_.stage()].a + (warp_ * 16 + lane() % 16) * kWindowBytes;
#pragma unroll
        for (int i = 0; i < kSlices; ++i)
          own[i] = load_blocks(row + ((2 * i + lane() / 16) ^ lane() % 8) * 16);
      }
      const auto& scales = shared_.scales[turn_.stage()];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Floats<4> part[kHalf / 8];
        const int first = half * kHalf * kWindowBytes;
        if constexpr (C::kTune & 2) asm volatile("bar.sync %0, 256;" ::"r"(1 + warp_ / 4) : "memory");
        open_products();
        if constexpr (C::kTune & 1) {
          wgmma_fp8<A, B, kHalf, false>(part, own[0], b.at(first));
#pragma unroll
          for (int i = 1; i < kSlices; ++i) wgmma_fp8<A, B, kHalf, true>(part, own[i], b.at(first + 32 * i));
        } else {
          wgmma_fp8<A, B, kHalf, false>(part, a.at(0), b.at(first));
#pragma unroll
          for (int i = 1; i < kSlices; ++i)
            wgmma_fp8<A, B, kHalf, true>(part, a.at(32 * i), b.at(first + 32 * i));
        }
        commit_products();
        if constexpr (C::kTune & 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp_ / 4) : "memory");
        float of_rows[2] = {1.0F, 1.0F};
        if constexpr (C::kScaled) {
          const float of_square = C::kSums == Sums::kSquares ? scales.b[half] : 1.0F;
#pragma unroll
          for (int i = 0; i < 2; ++i) of_rows[i] = scales.a[warp_ * 16 + 8 * i + lane() / 4] * of_square;
          pin(of_rows[0]);
          pin(of_rows[1]);
        }
        wait_for_products();
        pin_all(part);
        if (half == 1 && C::kSums != Sums::kRuns) release(turn_);
#pragma unroll
        for (int j = 0; j < kHalf / 8; ++j) {
          Floats<2> of_cols{1.0F, 1.0F};
          if constexpr (C::kSums == Sums::kRuns)
            of_cols = unpack(load<float, 2>(scales.b, half * kHalf + 8 * j + lane() % 4 * 2));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float& sum = sums[half * kHalf / 8 + j][i];
            sum = fmaf(part[j][i], of_rows[i / 2] * of_cols[i % 2], sum);
            pin(sum);
          }
        }
      }
      if constexpr (C::kSums == Sums::kRuns) {
        __syncwarp();
        release(turn_);
      }
    }
  }

  __device__ void write(const GroupedGemmParams& p, const Window& out, const Work& work,
                        Floats<4> (&sums)[kTileCols / 8]) {
    constexpr int kPanelCols = kWindowBytes / sizeof(Out);
    const int rows = work.rows - warp_ * kOutBox;
    if (rows <= 0) return;
    const Box<kOutBox> box(work.out + warp_ * kOutBox * p.out_stride, p.out_stride, rows);
    const int first_col = work.col;
    float factor = work.factor;
    if (!C::kOverRows && p.bias.data != nullptr) {
      const int group = work.group;
#pragma unroll
      for (int j = 0; j < kTileCols / 8; ++j) {
        const Floats<2> bias =
            unpack(load<Out, 2>(p.bias, group, min(first_col + 8 * j + lane() % 4 * 2, p.n - 2)));
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[j][i] = fmaf(sums[j][i], factor, bias[i % 2]);
      }
      factor = 1.0F;
    }
#pragma unroll
    for (int n = 0; n < kTileCols / kPanelCols; ++n) {
      char* panel = shared_.results[warp_][n % C::kOutPanels];
      if (lane() == 0) wait_for_stores<C::kOutPanels - 1>();
      __syncwarp();
      fill_panel(panel, sums + n * kPanelCols / 8, factor);
      publish_to_products();
      __syncwarp();
      if (lane() == 0) box.store(out, first_col + n * kPanelCols, panel, C::kOverRows && p.accumulate);
    }
  }

  __device__ static void fill_panel(char* panel, const Floats<4>* sums, float factor) {
    const auto pair = [&](int block, int lower) {
      return pack<Out>(Floats<2>{sums[block][2 * lower] * factor, sums[block][2 * lower + 1] * factor});
    };
    const auto chunk_at = [&](int row, int chunk) {
      return panel + row * kWindowBytes + (chunk ^ row % 8) * 16;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(Out) == 2) {
        store_blocks(chunk_at(lane() % 16, 2 * i + lane() / 16),
                     {pair(2 * i, 0).words[0], pair(2 * i, 1).words[0], pair(2 * i + 1, 0).words[0],
                      pair(2 * i + 1, 1).words[0]});
      } else {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower)
          store(chunk_at(8 * lower + lane() / 4, 2 * i + lane() % 4 / 2), lane() % 2 * 2, pair(i, lower));
      }
    }
  }

  Shared<C>& shared_;
  int warp_;
  Turn turn_;
};

template <class C, class List>
__global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(kThreads, 1)
    multiply(const __grid_constant__ Windows windows, const __grid_constant__ GroupedGemmParams p,
             const __grid_constant__ List list) {
  static_assert(sizeof(Shared<C>) <= kSharedBytes);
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
    Multiplier<C>(shared, warp).run(p, windows.out);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == kMultiplyingWarps) {
      Loader<C>(p, windows, shared).run(list);
    } else if constexpr (!C::kOverRows) {
      clear_left_over<typename C::Out>(p, threadIdx.x % kTeamThreads - kWarpSize, kTeamThreads - kWarpSize);
    }
  }
  sync_cluster();  // The other block may still arrive at this one's gates.
}

}  // namespace ng::grouped

// The grouped product for any GPU, type, shape and alignment.
//
// Algorithm: a block takes a 128x128 tile of one group's result, and each of its eight warps 64x32 of that.
//   The operands pass through registers into two buffers of shared memory, a step of the sum at a time, so
//   that one step's loads are in flight during the products of the step before. FP8 is widened to FP16 on the
//   way, which is exact. 16-bit types are multiplied on tensor cores, and FP32 by FMAs on the same fragments.
// Traffic: each operand is read once for each tile of the other, mostly from L2.
// Limits: none. Each element of out has one writer and one order of summation.
#include "ops/grouped/grouped_gemm_params.h"
#include "runtime/cuda/mma.cuh"
#include "runtime/cuda/reduce.cuh"

namespace ng::grouped {

// One step's part of an operand. It lies in shared memory as in global memory: in runs along the sum, or
// along the lines if kTransposed.
template <class T, bool kTransposed, bool kAligned>
class Slab {
 public:
  using Wide = decltype([] {
    if constexpr (sizeof(T) == 1) {
      return f16{};
    } else {
      return T{};
    }
  }());
  static constexpr int kStep = 64 / sizeof(Wide);
  static constexpr int kRunLength = kTransposed ? kPortableTile : kStep;
  static constexpr int kRuns = kTransposed ? kStep : kPortableTile;
  static constexpr int kPiece = 16 / sizeof(Wide);
  // The padding spreads eight runs over all banks.
  struct alignas(16) Buffer {
    Wide values[kRuns][kRunLength + kPiece];

    __device__ const Wide* at(int line, int position) const {
      return kTransposed ? &values[position][line] : &values[line][position];
    }
  };

  __device__ Slab(const char* matrix, int64_t stride, int line, int lines, int k)
      : first_(matrix + line * (kTransposed ? int64_t{sizeof(T)} : stride)),
        stride_(stride),
        lines_(lines - line),
        k_(k) {}

  // What lies past the last line or the end of the sum becomes zero.
  __device__ void fetch(int position) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int run = run_of(i) + (kTransposed ? position : 0);
      const int along = along_run() + (kTransposed ? 0 : position);
      const int count = run < (kTransposed ? k_ : lines_) ? (kTransposed ? lines_ : k_) - along : 0;
      const char* source = first_ + run * stride_;
      if (kAligned && count >= kPiece) {
        pieces_[i] = load<T, kPiece>(source, along);
        continue;
      }
      pieces_[i] = {};
#pragma unroll
      for (int j = 0; j < kPiece; ++j) {
        if (j < count)
          pieces_[i].words[j * sizeof(T) / 4] |= bits_at(source, along + j) << j * sizeof(T) % 4 * 8;
      }
    }
  }

  __device__ void put(Buffer& buffer) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if constexpr (kSame<T, Wide>) {
        store(buffer.values[run_of(i)], along_run(), pieces_[i]);
      } else {
        store(buffer.values[run_of(i)], along_run(), pack<Wide>(unpack(pieces_[i])));
      }
    }
  }

  // Blocks of 16 lines and 16 positions, in the order of mma()'s `a`.
  __device__ static Words<4> blocks(const Buffer& buffer, int line, int position) {
    const int lane = threadIdx.x % kWarpSize;
    const int in_block = lane % 8;
    return load_blocks<kTransposed>(buffer.at(line + lane / 8 % 2 * 8 + (kTransposed ? 0 : in_block),
                                              position + lane / 16 * 8 + (kTransposed ? in_block : 0)));
  }

 private:
  static constexpr int kPerRun = kRunLength / kPiece;
  static constexpr int kPieces = kRuns * kPerRun / kPortableThreads;

  __device__ static int run_of(int i) { return (i * kPortableThreads + threadIdx.x) / kPerRun; }
  __device__ static int along_run() { return threadIdx.x % kPerRun * kPiece; }

  __device__ static uint32_t bits_at(const char* run, int index) {
    if constexpr (kSame<T, float>) {
      return bits_of(load<T, 1>(run, index).element);
    } else {
      return load<T, 1>(run, index).element.bits;
    }
  }

  const char* first_;
  int64_t stride_;
  int lines_;
  int k_;
  Packed<T, kPiece> pieces_[kPieces];
};

// A warp's 64x32 sums, as four by four results of mma().
struct WarpSums {
  Floats<4> blocks[4][4] = {};

  __device__ static int first_row() { return threadIdx.x / kWarpSize / 4 * 64; }
  __device__ static int first_col() { return threadIdx.x / kWarpSize % 4 * 32; }
  // A thread has 8 rows and 8 columns of the tile.
  __device__ static int row(int i) { return first_row() + 8 * i + threadIdx.x % kWarpSize / 4; }
  __device__ static int col(int j) { return first_col() + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }
  __device__ float& operator()(int i, int j) { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  template <class SlabA, class SlabB>
  __device__ void add(const typename SlabA::Buffer& a, const typename SlabB::Buffer& b) {
    using Wide = SlabA::Wide;
    if constexpr (kSame<Wide, float>) {
#pragma unroll 4
      for (int position = 0; position < SlabA::kStep; ++position) {
#pragma unroll
        for (int n = 0; n < 64; ++n)
          (*this)(n / 8, n % 8) =
              fmaf(*a.at(row(n / 8), position), *b.at(col(n % 8), position), (*this)(n / 8, n % 8));
      }
    } else {
#pragma unroll
      for (int position = 0; position < SlabA::kStep; position += 16) {
        const Words<4> right[2] = {SlabB::blocks(b, first_col(), position),
                                   SlabB::blocks(b, first_col() + 16, position)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Words<4> left = SlabA::blocks(a, first_row() + 16 * i, position);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            mma<Wide>(blocks[i][j], left, right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
        }
      }
    }
  }
};

template <class Out>
__device__ void write_results(const GroupedGemmParams& p, const Group& g, char* out, int first_row,
                              int first_col, WarpSums& sums, float factor) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int col = first_col + WarpSums::col(j);
    if (col >= p.n) continue;
    const float bias =
        p.bias.data == nullptr ? 0.0F : load_one<Out>(p.bias.data, g.index * p.bias.stride + col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = first_row + WarpSums::row(i);
      if (row >= p.m_of(g)) continue;
      char* line = out + row * p.out_stride;
      store_one<Out>(line, col, fmaf(sums(i, j), factor, p.accumulate ? load_one<Out>(line, col) : bias));
    }
  }
}

// Zeroes this block's columns of the rows that belong to no group. The spare row tiles share them.
template <class Out>
__device__ void clear_left_over(const GroupedGemmParams& p, const Group& rest, int spare_tile,
                                int first_col) {
  const int col = first_col + threadIdx.x % kPortableTile;
  const int64_t end = min(int64_t{rest.rows}, (spare_tile + int64_t{1}) * kPortableTile);
  for (int64_t row = int64_t{spare_tile} * kPortableTile + threadIdx.x / kPortableTile;
       row < end && col < p.n; row += kPortableThreads / kPortableTile) {
    store_one<Out>(p.out + (rest.first_row + row) * p.out_stride, col, 0.0F);
  }
}

template <class A, class B, class Out, bool kTransposedA, bool kTransposedB, bool kScaled, bool kAligned,
          class List>
__global__ void __launch_bounds__(kPortableThreads, kScaled ? 1 : 2)
    multiply_anywhere(const __grid_constant__ GroupedGemmParams p, const __grid_constant__ List list) {
  using SlabA = Slab<A, kTransposedA, kAligned>;
  using SlabB = Slab<B, kTransposedB, kAligned>;
  constexpr int kStep = SlabA::kStep;
  __shared__ typename SlabA::Buffer a_buffers[2];
  __shared__ typename SlabB::Buffer b_buffers[2];

  const auto col_tiles = static_cast<uint32_t>(ceil_div(p.n, kPortableTile));
  const int row_tile = blockIdx.x / col_tiles;
  const int first_col = blockIdx.x % col_tiles * kPortableTile;
  const int tiles_each = (p.m + kPortableTile - 1) / kPortableTile;
  const Group g =
      p.over_rows ? p.groups[row_tile / tiles_each] : p.groups.owner(min(row_tile, p.groups.most_tiles - 1));
  if (const Group rest = p.groups.left_over(); !p.over_rows && row_tile >= rest.first_tile)
    return clear_left_over<Out>(p, rest, row_tile - rest.first_tile, first_col);
  const int first_row = (p.over_rows ? row_tile % tiles_each : row_tile - g.first_tile) * kPortableTile;
  char* out = p.out_of(g, list);
  if (out == nullptr) return;

  const int m = p.m_of(g);
  const int k = p.k_of(g);
  SlabA a(p.a.steps.into(p.a.data, g), p.a.stride, first_row, m, k);
  SlabB b(p.b_of(g, list), p.b.stride, first_col, p.n, k);
  WarpSums sums;
  WarpSums of_block;
  a.fetch(0);
  b.fetch(0);
#pragma unroll 1
  for (int position = 0; position < k; position += kStep) {
    const int turn = position / kStep % 2;
    a.put(a_buffers[turn]);
    b.put(b_buffers[turn]);
    __syncthreads();
    a.fetch(position + kStep);
    b.fetch(position + kStep);
    (kScaled ? of_block : sums).template add<SlabA, SlabB>(a_buffers[turn], b_buffers[turn]);
    if (!kScaled || ((position + kStep) % kScaleBlock != 0 && position + kStep < k)) continue;
    const auto scale = [&](const GroupedSide& side, int line, int lines) {
      return side.scales_of(g, min(line, lines - 1))[position / kScaleBlock * side.block_stride];
    };
    float of_cols[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) of_cols[j] = scale(p.b, first_col + WarpSums::col(j), p.n);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float of_row = scale(p.a, first_row + WarpSums::row(i), m);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums(i, j) = fmaf(of_block(i, j), of_row * of_cols[j], sums(i, j));
    }
    of_block = {};
  }
  write_results<Out>(p, g, out, first_row, first_col, sums, k == 0 ? 0.0F : p.factor(g));
}

}  // namespace ng::grouped

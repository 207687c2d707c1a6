// The two products that attention and its gradients are made of, on tiles in FP32.
//
// A block owns 64 rows of one head of a result, and a slice of up to 128 of their columns, in registers. It
// walks along the other sequence 64 rows at a time: dots() gives a square tile of scores, the kernel turns
// them into weights, and accumulate() adds the weighted rows to the result. Both stream their operands
// through one small buffer, so that any head size fits in 40 KB of shared memory, and several blocks on a
// multiprocessor hide each other's loads.
//
// Threads form 8 teams of 16. A team owns every eighth row, and its lanes interleave along the columns.
#pragma once

#include "core/math.h"
#include "ops/attention/attention_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

inline constexpr int kAttentionThreads = 128;
inline constexpr int kTile = 64;
inline constexpr int kLanes = 16;
inline constexpr int kTeams = kAttentionThreads / kLanes;
inline constexpr int kOwnRows = kTile / kTeams;
inline constexpr int kOwnCols = kTile / kLanes;
inline constexpr int kDepth = 32;  // Terms of a product that are staged at once.
inline constexpr int kWidestSlice = 128;

__device__ inline int team_lane() { return threadIdx.x % kLanes; }
// The row and the column of a tile that a thread's element (i, j) stands for.
__device__ inline int own_row(int i) { return threadIdx.x / kLanes + i * kTeams; }
__device__ inline int own_col(int j) { return team_lane() + j * kLanes; }

__device__ inline int at_most(int64_t count, int most) {
  return count < most ? static_cast<int>(count) : most;
}

__device__ inline int64_t keys_end(const AttentionParams& p, int64_t query) {
  return min(query + p.right + 1, p.keys.rows);
}

// A thread's share of 64 rows.
template <int kCols>
struct Fragment {
  Floats<kCols> rows[kOwnRows];

  __device__ Floats<kCols>& operator[](int i) { return rows[i]; }
};

// The padding spreads what a warp reads or writes at once over all banks.
struct alignas(16) TileMemory {
  union {
    float factors[2][kTile][kDepth + 4];  // Of dots().
    float terms[kDepth][kWidestSlice];    // Of accumulate().
  };
  float weights[kTile][kTile + kLanes];
  // The mask and the dropout of the tile, by query.
  int visible[kTile];  // The first this many keys.
  uint32_t kept[kTile][kTile / 32];
};

// Where a block's share of a result starts.
struct Place {
  int64_t batch;
  int64_t head;
  int64_t row;
  int64_t col;
};

// kRun is the elements in a load: 4 if every row is aligned to that and is a multiple of it, or else 1.
// kWidth is the columns in a slice.
template <class T, int kRun, int kWidth, bool kDropout>
class Tiling {
  static_assert(kWidth % (2 * kLanes) == 0 && kWidth <= kWidestSlice);
  static constexpr int kSumCols = kWidth / kLanes;
  static constexpr int kSumRun = kSumCols < 4 ? kSumCols : 4;  // Neighbouring columns that a thread owns.

 public:
  static constexpr int kBlocks = kRun == 4 ? 3 : 2;  // That a multiprocessor's registers should hold.

  using Scores = Fragment<kOwnCols>;
  using Sums = Fragment<kSumCols>;

  // Up to a tile of one head's rows.
  struct Rows {
    T* data;
    int64_t stride;
    int count;
    int64_t size;

    __device__ Rows(const HeadsRef& tensor, int64_t batch, int64_t head, int64_t first, int64_t length,
                    int64_t head_size)
        : data(static_cast<T*>(tensor.first.data) + tensor.offset(batch, head, first)),
          stride(tensor.first.stride),
          count(at_most(length - first, kTile)),
          size(head_size) {}
  };

  __device__ Tiling(const AttentionParams& p, TileMemory& memory) : p_(p), memory_(memory) {}

  // In a result of this shape. Under a causal mask the last queries and the first keys have the most work,
  // and should start first.
  __device__ static Place place(int64_t heads, int64_t length, int64_t size, bool last_first) {
    const auto slices = static_cast<uint32_t>(size == 0 ? 1 : ceil_div(size, kWidth));
    const auto tiles = static_cast<uint32_t>(ceil_div(length, kTile));
    const uint32_t tile = blockIdx.x / slices % tiles;
    const uint32_t head = blockIdx.x / slices / tiles;
    return {head / static_cast<uint32_t>(heads), head % static_cast<uint32_t>(heads),
            int64_t{last_first ? tiles - 1 - tile : tile} * kTile, int64_t{blockIdx.x % slices} * kWidth};
  }

  // One past the last key that any query of a tile sees.
  __device__ int64_t keys_end(int64_t first_query) const {
    return ng::keys_end(p_, first_query + at_most(p_.queries.rows - first_query, kTile) - 1);
  }

  // Finds the mask and the dropout of a tile. They can be read from the next dots() to the next accumulate().
  __device__ void enter(int64_t batch, int64_t head, int64_t first_query, int64_t first_key) {
    static_assert(kAttentionThreads == kTile * (kTile / 32));
    const int query = threadIdx.x % kTile;
    const int word = threadIdx.x / kTile;
    const int64_t visible =
        first_query + query < p_.queries.rows ? ng::keys_end(p_, first_query + query) - first_key : 0;
    if (word == 0) memory_.visible[query] = visible < 0 ? 0 : at_most(visible, kTile);
    if constexpr (kDropout) {
      uint32_t kept = 0;
#pragma unroll 1
      for (int bit = 0; bit < 32; bit += kKeysPerDraw) {
        const RandomBits draws =
            p_.draws(p_.row_of(batch, head, first_query + query), first_key + word * 32 + bit);
#pragma unroll
        for (int k = 0; k < kKeysPerDraw; ++k) kept |= uint32_t{p_.keeps(draws.half(k))} << (bit + k);
      }
      memory_.kept[query][word] = kept;
    }
  }

  // These count from the tile's corner.
  __device__ bool sees(int query, int key) const { return key < memory_.visible[query]; }
  __device__ float drop(int query, int key, float value) const {
    if constexpr (kDropout)
      value *= (memory_.kept[query][key / 32] >> key % 32 & 1) != 0 ? p_.rate.keep_scale : 0.0F;
    return value;
  }

  // a * b^T, which is zero past the rows that they have. Always passes a barrier.
  __device__ Scores dots(const Rows& a, const Rows& b) {
    Scores scores{};
    int64_t col = 0;
    do {
      const Patch<kTile, kDepth> a_patch(a, 0, col);
      const Patch<kTile, kDepth> b_patch(b, 0, col);
      __syncthreads();
      a_patch.put(memory_.factors[0]);
      b_patch.put(memory_.factors[1]);
      __syncthreads();
      const int depth = at_most(a.size - col, kDepth);
#pragma unroll 1
      for (int k = 0; k < depth; k += 4) {
        Floats<4> y[kOwnCols];
#pragma unroll
        for (int j = 0; j < kOwnCols; ++j) y[j] = read<4>(memory_.factors[1][own_col(j)], k);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          const Floats<4> x = read<4>(memory_.factors[0][own_row(i)], k);
#pragma unroll
          for (int n = 0; n < 4 * kOwnCols; ++n) {
            scores[i][n % kOwnCols] =
                fmaf(x[n / kOwnCols], y[n % kOwnCols][n / kOwnCols], scores[i][n % kOwnCols]);
          }
        }
      }
      col += kDepth;
    } while (col < a.size);
    return scores;
  }

  // A thread may write its weights from the end of dots() to the next accumulate().
  __device__ float& weight(int i, int j) { return memory_.weights[own_row(i)][own_col(j)]; }

  // sums += weights * the slice of `b` that starts at column `col`.
  __device__ void accumulate(const Rows& b, int64_t col, Sums& sums) {
#pragma unroll 1
    for (int row = 0; row < b.count; row += kDepth) {
      const Patch<kDepth, kWidth> patch(b, row, col);
      __syncthreads();
      patch.put(memory_.terms);
      __syncthreads();
#pragma unroll 1
      for (int k = 0; k < kDepth; k += 4) {
        Floats<4> x[kOwnRows];
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) x[i] = read<4>(memory_.weights[own_row(i)], row + k);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
#pragma unroll
          for (int c = 0; c < kSumCols; c += kSumRun) {
            const Floats<kSumRun> y = read<kSumRun>(memory_.terms[k + n], sum_col(c));
#pragma unroll
            for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
              for (int r = 0; r < kSumRun; ++r) sums[i][c + r] = fmaf(x[i][n], y[r], sums[i][c + r]);
            }
          }
        }
      }
    }
  }

  __device__ static void scale(Floats<kSumCols>& row, float factor) {
#pragma unroll
    for (int c = 0; c < kSumCols; ++c) row[c] *= factor;
  }

  __device__ static void write(const Rows& to, int64_t col, Sums& sums) {
    const int cols = at_most(to.size - col, kWidth);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int c = 0; c < kSumCols; ++c) {
        if (own_row(i) < to.count && sum_col(c) < cols) {
          store_one<T>(to.data + own_row(i) * to.stride + col, sum_col(c), sums[i][c]);
        }
      }
    }
  }

 private:
  // A rectangle of Rows on its way to shared memory, padded with zeros. Its loads are all in flight while the
  // block waits for the buffer to be free.
  template <int kRows, int kCols>
  class Patch {
    static constexpr int kThreadsPerRow = kCols / kRun;
    static constexpr int kRowStep = kAttentionThreads / kThreadsPerRow;

   public:
    __device__ Patch(const Rows& from, int row, int64_t col) {
      const int rows = col + first_col() < from.size ? from.count - row - first_row() : 0;
      const T* source = from.data + (row + first_row()) * from.stride + col + first_col();
#pragma unroll
      for (int i = 0; i < kRows / kRowStep; ++i, source += kRowStep * from.stride) {
        runs_[i] = i * kRowStep < rows ? load<T, kRun>(source, 0) : Packed<T, kRun>{};
      }
    }

    template <int kPitch>
    __device__ void put(float (&to)[kRows][kPitch]) const {
#pragma unroll
      for (int i = 0; i < kRows / kRowStep; ++i) {
        store(to[first_row() + i * kRowStep], first_col(), pack<float>(unpack(runs_[i])));
      }
    }

   private:
    __device__ static int first_row() { return threadIdx.x / kThreadsPerRow; }
    __device__ static int first_col() { return threadIdx.x % kThreadsPerRow * kRun; }

    Packed<T, kRun> runs_[kRows / kRowStep];
  };

  template <int N>
  __device__ static Floats<N> read(const float* row, int col) {
    return unpack(load<float, N>(row, col));
  }

  // The column of the slice that a thread's element `c` stands for.
  __device__ static int sum_col(int c) {
    return (c / kSumRun * kLanes + team_lane()) * kSumRun + c % kSumRun;
  }

  const AttentionParams& p_;
  TileMemory& memory_;
};

}  // namespace ng

// Where attention's matrices lie: rows in global memory, tiles in shared memory, and fragments in registers.
#pragma once

#include "ops/attention/attention_params.h"
#include "ops/attention/attention_tiling_params.h"
#include "runtime/cuda/reduce.cuh"
#include "runtime/cuda/wgmma.cuh"

namespace ng::tiled {

inline constexpr int kChunkBytes = 16;
inline constexpr int kPanelChunks = kPanelRowBytes / kChunkBytes;
inline constexpr int kQuad = 4;  // The lanes that share a row of a fragment.

__device__ inline int warp() { return threadIdx.x / kWarpSize; }
__device__ inline int quad_lane() { return threadIdx.x % kQuad; }

// All that a kernel is specialised on. The numbers are a TileShape.
template <class T, class BiasType, uint32_t kFeatures, int... kNumbers>
struct Tiling {
  using Element = T;
  using Bias = BiasType;

  static constexpr TileShape kShape{kNumbers...};
  static constexpr int kWarps = kShape.warps;
  static constexpr int kStrips = kShape.strips;
  static constexpr int kColumns = kShape.columns;
  static constexpr int kStages = kShape.stages;
  static constexpr int kKeyWidth = kShape.key_width;
  static constexpr int kValueWidth = kShape.value_width;
  static constexpr int kLeastBlocks = kShape.least_blocks;
  static constexpr int kThreads = kShape.threads();
  static constexpr int kRows = kShape.rows();
  static constexpr int kOwnRows = 2 * kStrips;
  static constexpr int kChunk = kChunkBytes / sizeof(T);  // In elements.

  __device__ static constexpr bool has(Feature feature) { return (kFeatures & feature) != 0; }

  // The first row of this warp's strip, and the row that a thread's row `i` of a Fragment stands for.
  __device__ static int strip_row(int strip) { return (strip * kWarps + warp()) * kStripRows; }
  __device__ static int own_row(int i) { return strip_row(i / 2) + i % 2 * 8 + lane() / kQuad; }

  // Eight threads copy a row of a panel. A thread's copy `i` is of this row.
  static constexpr int kCopyStep = kThreads / kPanelChunks;
  __device__ static int copied_row(int i) { return threadIdx.x / kPanelChunks + i * kCopyStep; }
};

// The column that a thread's column `j` of a Fragment stands for is 2 * quad_lane() plus this.
__device__ constexpr int column_step(int j) { return j / 2 * 8 + j % 2; }
__device__ inline int own_column(int j) { return 2 * quad_lane() + column_step(j); }

// A thread's share of a matrix with the block's rows, as tensor cores hold their sums.
template <class C, int kWidth>
struct Fragment {
  static constexpr int kBlocks = kWidth / 8;
  static constexpr int kOwnColumns = kWidth / kQuad;

  Floats<4> blocks[C::kStrips][kBlocks];

  __device__ float& operator()(int i, int j) { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  // Calls visit(element, i, j).
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) visit((*this)(i, j), i, j);
    }
  }
};

template <class C>
using Scores = Fragment<C, C::kColumns>;

// Given an `if`, the compiler branches around each store, and works out its address anew.
__device__ inline void store_if(bool wanted, void* global, uint32_t low, uint32_t high) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(uint32_t{wanted}),
      "l"(global), "r"(low), "r"(high)
      : "memory");
}

// A row of one head. One that is not real reads as zeros, and its memory is never touched.
template <class C>
struct Row {
  using T = typename C::Element;

  T* data;
  bool real;

  __device__ Row(const HeadsRef& tensor, uint32_t batch, uint32_t head, int64_t row, bool is_real)
      : data(static_cast<T*>(tensor.first.data) + tensor.offset(batch, head, row)), real(is_real) {}

  // The 16 bytes from column `col` on, with zeros from column `size` on.
  __device__ Packed<T, C::kChunk> chunk(int col, int size) const {
    if constexpr (C::has(kAligned)) {
      return real && col < size ? load<T, C::kChunk>(data, col) : Packed<T, C::kChunk>{};
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      const int count = real ? size - col : 0;
      Packed<T, C::kChunk> packed{};
#pragma unroll
      for (int k = 0; k < C::kChunk; ++k) {
        if (k < count) packed.words[k / kPerWord] |= bits(data[col + k]) << k % kPerWord * 16;
      }
      return packed;
    }
  }

  // Writes row `i` of `sums`, times `factor`, from column `first` on. The whole warp must call.
  template <int kWidth>
  __device__ void write(Fragment<C, kWidth>& sums, int i, float factor, int first, int size) const {
    // The sums of a hole can be NaN.
    const auto value = [&](int j) { return C::has(kHoles) && factor == 0 ? 0.0F : sums(i, j) * factor; };
    // With 16-bit elements, neighbours trade pairs, so that a quad writes a whole sector.
    const bool odd = C::has(kAligned) && sizeof(T) == 2 && lane() % 2 != 0;
    const int start = first + own_column(0) + (odd ? 6 : 0);
    const int count = real ? size - start : 0;
    T* to = data + start;
#pragma unroll
    for (int j = 0; j < sums.kOwnColumns; j += 4) {
      if constexpr (!C::has(kAligned)) {
#pragma unroll
        for (int k = j; k < j + 4; ++k) {
          if (column_step(k) < count) store_one<T>(to, column_step(k), value(k));
        }
      } else if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int k = j; k < j + 4; k += 2) {
          store_if(column_step(k) < count, to + column_step(k), bits_of(value(k)), bits_of(value(k + 1)));
        }
      } else {
        const uint32_t left = pack_pair<T>(value(j), value(j + 1));
        const uint32_t right = pack_pair<T>(value(j + 2), value(j + 3));
        const uint32_t got = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
        store_if(column_step(j) < count, to + column_step(j), odd ? got : left, odd ? right : got);
      }
    }
  }

 private:
  __device__ static uint32_t bits(T element) {
    if constexpr (sizeof(T) == 4) {
      return bits_of(element);
    } else {
      return element.bits;
    }
  }
};

// A matrix in shared memory, in the swizzled panels that wgmma.cuh describes. They also keep ldmatrix, and
// the copies that fill them, free of bank conflicts.
template <class C, int kRows, int kWidth>
struct Tile {
  static constexpr int kChunks = kWidth / C::kChunk;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = ceil_div(kChunks, kPanelChunks) * kPanelBytes;
  static constexpr int kCopies = ceil_div(kRows, C::kCopyStep);

  char* data;

  __device__ static constexpr int offset(int row, int chunk) {
    return chunk / kPanelChunks * kPanelBytes + row * kPanelRowBytes +
           (chunk ^ row) % kPanelChunks * kChunkBytes;
  }

  // The address so many rows and chunks from the offset `start`, whose own row and chunk have other bits.
  // All but a few values of the swizzle thus become constants in the instructions.
  __device__ char* at(int start, int rows, int chunks) const {
    const int step = offset(rows, chunks);
    return data + (start ^ step % kPanelRowBytes) + (step - step % kPanelRowBytes);
  }

  // Starts to fill the tile with columns `first` on of the rows that source(i) gives for C::copied_row(i).
  template <class Source>
  __device__ void fill(Source source, int first, int size) const {
    const int own_chunk = threadIdx.x % kPanelChunks;
    const int start = offset(C::copied_row(0), own_chunk);
#pragma unroll(C::has(kAligned) ? kCopies : 1)
    for (int i = 0; i < kCopies; ++i) {
      if (kRows % C::kCopyStep != 0 && C::copied_row(i) >= kRows) break;
      const Row<C> row = source(i);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += kPanelChunks) {
        char* to = at(start, i * C::kCopyStep, chunk);
        const int col = first + own_chunk * C::kChunk;
        if constexpr (C::has(kAligned)) {
          copy_async(to, row.data + col + chunk * C::kChunk, row.real && col + chunk * C::kChunk < size);
        } else {
          store(to, 0, row.chunk(col + chunk * C::kChunk, size));
        }
      }
    }
  }
};

__device__ inline char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// Waits until products can read what the block has copied, but for the last kPending groups.
template <class C, int kPending>
__device__ void await_tiles() {
  wait_for_copies<kPending>();
  if constexpr (C::has(kWarpgroups)) publish_to_products();
  __syncthreads();
}

// Passes `steps` tiles through the C::kStages buffers of a ring, with one barrier a step. fill(stage) starts
// the copies of the next tile. use(step, stage, refill) must call refill() once, and be done with the tile
// when it returns. Copies that began before the call arrive with the first tile.
template <class C, class Fill, class Use>
__device__ void stream_tiles(int steps, Fill fill, Use use) {
  static_assert(C::kStages >= 2);
  const auto refill = [&](int step, int stage) {
    if (step < steps) fill(stage);
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < C::kStages - 1; ++step) refill(step, step);

  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_tiles<C, C::kStages - 2>();
    use(step, stage, [&] { refill(step + C::kStages - 1, stage == 0 ? C::kStages - 1 : stage - 1); });
    stage = stage == C::kStages - 1 ? 0 : stage + 1;
  }
  wait_for_copies();
}

}  // namespace ng::tiled

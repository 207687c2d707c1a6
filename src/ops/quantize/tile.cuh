// Joins a producer to a writer: plain values, per-tensor FP8 in both orientations, amax and column sums.
//
// Algorithm: a block takes a 128x128 tile. A thread takes kWidth columns of quads, which are four consecutive
//   rows, and has at least one quad's loads in flight. Rowwise outputs go straight from registers. For the
//   columnwise one, each quad's bytes are transposed in registers and cross swizzled shared memory as words,
//   so that both orientations leave in whole 128-byte lines.
// Traffic: the producer's inputs are read once, and each output is written once.
// Limits: none on shape; kWidth is 8 where rows are aligned, and 1 otherwise. Column sums are per tile, in a
//   fixed order. The only atomic is a maximum.
//
// A producer's file includes this one, and so has every writer.
#pragma once

#include "ops/quantize/blocks.cuh"
#include "ops/quantize/producer.cuh"

namespace ng {

template <class PlainType, class RoundedType, class Fp8Type, bool rowwise, bool columnwise, bool amax,
          bool sums>
struct Writer {
  using Plain = PlainType;
  using Rounded = RoundedType;
  using Fp8 = Fp8Type;
  static constexpr bool kRowwise = rowwise;
  static constexpr bool kColumnwise = columnwise;
  static constexpr bool kAmax = amax;
  static constexpr bool kSums = sums;
};

// A tile's FP8 codes, transposed. Word `quad` of a column lies at quad ^ 2 * (col / 8): a warp's stores then
// hit 32 banks, and a 16-byte load finds four neighbours, with its halves swapped in every other group of
// columns.
class TransposedTile {
 public:
  template <class Fp8>
  __device__ void put(int col, int quad, const Packed<Fp8, 1> (&rows)[4]) {
    at(col, quad) = rows[0].element.bits | rows[1].element.bits << 8 | rows[2].element.bits << 16 |
                    rows[3].element.bits << 24;
  }

  template <class Fp8>
  __device__ void put(int col, int quad, const Packed<Fp8, 8> (&rows)[4]) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t interleave = pair == 0 ? 0x5140 : 0x7362;
        const uint32_t upper = __byte_perm(rows[0].words[word], rows[1].words[word], interleave);
        const uint32_t lower = __byte_perm(rows[2].words[word], rows[3].words[word], interleave);
        uint32_t* first = &at(col, quad) + (4 * word + 2 * pair) * kQuads;
        first[0] = __byte_perm(upper, lower, 0x5410);
        first[kQuads] = __byte_perm(upper, lower, 0x7632);
      }
    }
  }

  // Writes `cols` columns as the rows of p.columnwise from `first_col` on.
  __device__ void flush(const WriterParams& p, int64_t first_row, int64_t first_col, int cols) const {
    constexpr int kVectors = kTileSize / 16;
    constexpr int kCols = kTileThreads / kVectors;  // At a time.
    const int vector = threadIdx.x % kVectors;
    const int own = threadIdx.x / kVectors;
    const int64_t row = first_row + vector * 16;
    const auto vector_of = [&](int col) {
      const uint4 v = reinterpret_cast<const uint4*>(words_[col])[vector ^ (col / 16)];
      return col / 8 % 2 == 1 ? uint4{v.z, v.w, v.x, v.y} : v;
    };
    const auto out_of = [&](int col) {
      return static_cast<uint8_t*>(p.columnwise.data) + (first_col + col) * p.columnwise.stride + row;
    };
    if (row < p.columnwise_vector_length) {
      uint4 vectors[kTileSize / kCols];
#pragma unroll
      for (int i = 0; i < kTileSize / kCols; ++i) vectors[i] = vector_of(own + i * kCols);
#pragma unroll
      for (int i = 0; i < kTileSize / kCols; ++i) {
        if (own + i * kCols < cols) *reinterpret_cast<uint4*>(out_of(own + i * kCols)) = vectors[i];
      }
      return;
    }
#pragma unroll 1
    for (int col = own; col < cols; col += kCols) {
      uint4 v = vector_of(col);
#pragma unroll 1
      for (int byte = 0; byte < 16 && row + byte < p.columnwise_length; ++byte) {
        out_of(col)[byte] = v.x;
        v = {__funnelshift_r(v.x, v.y, 8), __funnelshift_r(v.y, v.z, 8), __funnelshift_r(v.z, v.w, 8),
             v.w >> 8};
      }
    }
  }

 private:
  static constexpr int kQuads = kTileSize / 4;

  __device__ uint32_t& at(int col, int quad) { return words_[col][quad ^ (col / 8 * 2)]; }

  alignas(16) uint32_t words_[kTileSize][kQuads];
};

// Writes one run of one row, and returns its FP8 codes.
template <class W, int V>
__device__ auto write_run(const WriterParams& p, int64_t row, int64_t col, Floats<V> y, float scale,
                          float& amax, Floats<V>& sums) {
  if constexpr (W::kSums) sums += y;
  if constexpr (kPresent<typename W::Plain>) store(p.plain, row, col, pack<typename W::Plain>(y));
  y = unpack(pack<typename W::Rounded>(y));
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if constexpr (W::kAmax) amax = fmaxf(amax, fabsf(y[i]));
    y[i] *= scale;
  }
  if constexpr (kPresent<typename W::Fp8>) {
    const auto codes = pack<typename W::Fp8>(y);
    if constexpr (W::kRowwise) store(p.rowwise, row, col, codes);
    return codes;
  } else {
    return none{};
  }
}

template <class Producer, class W, class Crew>
__device__ __forceinline__ void write_tile(const Crew& crew, const typename Producer::Params& inputs,
                                           const WriterParams& p, const TilePlace& place) {
  constexpr int V = Producer::kWidth;
  constexpr int kHalves = Producer::kHalves;
  constexpr int kColThreads = kTileSize / V;
  constexpr int kRowThreads = kTileThreads / kColThreads;
  constexpr int kQuadsPerThread = kTileSize / 4 / kRowThreads;
  constexpr int kQuadsInFlight = sizeof(typename Producer::Loaded) <= 24 ? 2 : 1;
  const auto transposed = [&](int half) -> auto& { return crew.template room<TransposedTile>(half); };

  const auto [first_row, first_col, rows, cols, origin] = place;
  // Past an edge, a thread loads the last row or run again and drops it, so that no load waits on a branch.
  const int tile_col = threadIdx.x % kColThreads * V;
  const int64_t col = first_col + min(tile_col, cols - V);
  if constexpr (kGathers<Producer>) Producer::gather(inputs, place);
  const Producer producer{inputs, col};

  float amax = 0.0F;
  Floats<V> sums[kHalves] = {};
#pragma unroll 1
  for (int batch = 0; batch < kQuadsPerThread; batch += kQuadsInFlight) {
    const auto quad = [&](int q) {
      return (batch + q) * kRowThreads + static_cast<int>(threadIdx.x) / kColThreads;
    };
    typename Producer::Loaded loaded[kQuadsInFlight][4];
#pragma unroll
    for (int q = 0; q < kQuadsInFlight; ++q) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        loaded[q][i] = producer.fetch(origin + first_row + min(4 * quad(q) + i, rows - 1));
    }
    const float scale =
        kPresent<typename W::Fp8> ? crew.scale(p) : 1.0F;  // Read while the loads are in flight.
#pragma unroll
    for (int q = 0; q < kQuadsInFlight; ++q) {
      decltype(write_run<W>(p, 0, 0, sums[0], scale, amax, sums[0])) codes[kHalves][4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool outside = 4 * quad(q) + i >= rows || tile_col >= cols;
        if (outside && !kShuffles<Producer>) continue;
        const int64_t row = first_row + 4 * quad(q) + i;
        Floats<V> y[kHalves];
        producer.produce(loaded[q][i], origin + row, y);
        if (outside) continue;
#pragma unroll
        for (int h = 0; h < kHalves; ++h)
          codes[h][i] = write_run<W>(p, row, h * p.cols + col, y[h], scale, amax, sums[h]);
      }
      if constexpr (W::kColumnwise) {
#pragma unroll
        for (int h = 0; h < kHalves; ++h) transposed(h).put(tile_col, quad(q), codes[h]);
      }
    }
  }

  if constexpr (W::kAmax) {
    crew.sync_and_raise(p.amax, amax);  // Its barrier also completes the transposed tiles.
  } else if constexpr (W::kColumnwise) {
    crew.sync();
  }
#pragma unroll
  for (int h = 0; h < kHalves; ++h) {
    if constexpr (W::kColumnwise) transposed(h).flush(p, first_row, h * p.cols + first_col, cols);
    if constexpr (W::kSums) {
      write_column_sums(sums[h], p.column_sums + (first_row / kTileSize * kHalves + h) * p.cols + first_col,
                        cols);
    }
  }
}

template <class Producer, class W>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks<Producer>)
    write_tiles(const __grid_constant__ typename Producer::Params inputs,
                const __grid_constant__ WriterParams p) {
  wait_for_earlier_kernels();
  if constexpr (kPresent<typename W::Fp8>) {
    if (blockIdx.x == 0 && threadIdx.x == 0) record_scale(p, writer_scale(p));
    if (p.rows == 0 || p.cols == 0) return;
  }
  write_tile<Producer, W>(WholeBlock{}, inputs, p, TilePlace::of(tile_index(p.descends), p.rows, p.cols));
}

template <class Producer, class W>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks<Producer>)
    grouped_write_tiles(const __grid_constant__ typename Producer::Params inputs,
                        const __grid_constant__ WriterParams p, const __grid_constant__ Grouping grouping) {
  wait_for_earlier_kernels();
  if constexpr (kPresent<typename W::Fp8>) {
    for (int index = threadIdx.x; blockIdx.x == 0 && index < grouping.groups.count; index += kTileThreads) {
      const WriterParams own = grouping.of_group(p, {index});
      record_scale(own, writer_scale(own));
    }
    if (p.rows == 0 || p.cols == 0) return;
  }
  const auto [group, place] = GroupedPlace::of(tile_index(p.descends), grouping.groups, p.cols);
  if (group.index < grouping.groups.count)
    write_tile<Producer, W>(WholeBlock{}, inputs, grouping.of_group(p, group), place);
}

}  // namespace ng

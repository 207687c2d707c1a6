// Joins a producer to a block recipe's writer: codes and scales in both orientations, plain values and column
// sums.
//
// Algorithm: a block produces a 128x128 tile into shared memory, with all of a thread's loads in flight. Then
//   a thread takes four strips, which are 16 values of a line, in each orientation. Eight neighbouring lanes
//   hold one line, so a block's amax is a few shuffles away, and codes leave as whole lines. The Hadamard
//   transform of a strip stays in one thread's registers.
// Traffic: the producer's inputs are read once, and each output is written once. NVFP4 reads them once more
//   for its amaxes.
// Limits: none on shape, except that halves are whole tiles wide. The only atomic is a maximum.
#pragma once

#include "ops/quantize/block_codes.cuh"
#include "ops/quantize/producer.cuh"

namespace ng {

template <Blocks blocks, class Fp8Type, bool plain, bool rowwise, bool columnwise, bool sums, bool square,
          bool hadamard, bool stochastic, bool transposed>
struct BlockWriter {
  using Fp8 = Fp8Type;
  static constexpr Blocks kBlocks = blocks;
  static constexpr bool kPlain = plain;
  static constexpr bool kRowwise = rowwise;
  static constexpr bool kColumnwise = columnwise;
  static constexpr bool kSums = sums;
  static constexpr bool kSquare = square;
  static constexpr bool kHadamard = hadamard;
  static constexpr bool kStochastic = stochastic;
  static constexpr bool kTransposed = transposed;  // A tile's rows are the matrix's columns.
};

inline constexpr int kStripsPerLine = kTileSize / kStrip;
inline constexpr int kLinesPerThread = kTileSize * kStripsPerLine / kTileThreads;

// This thread's strips are at one place in kLinesPerThread consecutive lines. A warp has 16 lines.
__device__ inline int own_strip() { return threadIdx.x % kStripsPerLine; }
__device__ inline int own_first_line() { return threadIdx.x / kStripsPerLine * kLinesPerThread; }

// A tile's values, in runs of eight. Runs trade places within a row, so that eight lanes find different banks
// whether they read along a row or 16 rows apart.
template <class T>
class StagedTile {
 public:
  // Within a strip of a column, the next row's element is kTileSize further on.
  __device__ T* at(int row, int col) { return values_ + index(row, col); }

  __device__ Strip row_strip(int row) const {
    Strip strip;
#pragma unroll
    for (int first = 0; first < kStrip; first += 8) {
      const Floats<8> run = unpack(load<T, 8>(values_, index(row, own_strip() * kStrip + first)));
#pragma unroll
      for (int i = 0; i < 8; ++i) strip[first + i] = run[i];
    }
    return strip;
  }

  // Calls visit(i, strip) for each of this thread's, in order.
  template <bool kColumns, class Visit>
  __device__ void each_strip(Visit visit) const {
    if constexpr (kColumns) {
#pragma unroll
      for (int first = 0; first < kLinesPerThread; first += 2) {
        const T* top = values_ + index(own_strip() * kStrip, own_first_line() + first);
        Packed<T, 2> pairs[kStrip];
#pragma unroll
        for (int i = 0; i < kStrip; ++i) pairs[i] = load<T, 2>(top, i * kTileSize);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          Strip strip;
#pragma unroll
          for (int i = 0; i < kStrip; ++i) strip[i] = unpack(pairs[i])[side];
          visit(first + side, strip);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLinesPerThread; ++i) visit(i, row_strip(own_first_line() + i));
    }
  }

 private:
  __device__ static uint32_t index(uint32_t row, uint32_t col) {
    return row * kTileSize + (col ^ (row / kStrip ^ col / 64) * 8);
  }

  alignas(16) T values_[kTileSize * kTileSize];
};

// Fills a tile for each half, with zeros past the matrix's edges, and writes what needs no scale.
template <class Producer, class T, bool kPlain, bool kSums, class Crew>
__device__ void stage(const Crew& crew, const typename Producer::Params& inputs, const BlockParams& p,
                      const TilePlace& place) {
  constexpr int V = Producer::kWidth;
  constexpr int kHalves = Producer::kHalves;
  constexpr int kRowThreads = kTileThreads * V / kTileSize;
  constexpr int kRowsInFlight = sizeof(typename Producer::Loaded) <= 24 ? 8 : 4;

  // Past an edge, a thread loads the last row or run again and drops it, so that no load waits on a branch.
  const int tile_col = threadIdx.x % (kTileSize / V) * V;
  const int64_t col = place.first_col + min(tile_col, place.cols - V);
  if constexpr (kGathers<Producer>) Producer::gather(inputs, place);
  const Producer producer{inputs, col};
  Floats<V> sums[kHalves] = {};
#pragma unroll 1
  for (int batch = 0; batch < kTileSize; batch += kRowsInFlight * kRowThreads) {
    const int first = batch + threadIdx.x / (kTileSize / V) * kRowsInFlight;
    typename Producer::Loaded loaded[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i)
      loaded[i] = producer.fetch(place.origin + place.first_row + min(first + i, place.rows - 1));
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const bool inside = first + i < place.rows && tile_col < place.cols;
      const int64_t row = place.first_row + first + i;
      Floats<V> y[kHalves];
      if (inside || kShuffles<Producer>) producer.produce(loaded[i], place.origin + row, y);
#pragma unroll
      for (int h = 0; h < kHalves; ++h) {
        Packed<T, V> values{};
        if (inside) {
          values = pack<T>(y[h]);
          if constexpr (kSums) sums[h] += y[h];
          if constexpr (kPlain) store(p.plain, row, h * p.cols + col, values);
        }
        store(crew.template room<StagedTile<T>>(h).at(first, tile_col), i * kTileSize, values);
      }
    }
  }

  if constexpr (kSums) {
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {  // Its barriers also complete the tiles.
      const int64_t first = (place.first_row / kTileSize * kHalves + h) * p.cols + place.first_col;
      write_column_sums(sums[h], p.column_sums + first, place.cols);
    }
  } else {
    crew.sync();
  }
}

// The amax of each 16x16 patch of a tile, and from those that of the square block around a thread's strips.
template <Blocks kBlocks>
class SquareAmax {
 public:
  template <class T>
  __device__ void measure(const StagedTile<T>& tile) {
    float amax = 0.0F;
    tile.template each_strip<false>(
        [&](int, const Strip& x) { amax = Larger{}(amax, strip_amax<Larger>(x)); });
#pragma unroll
    for (int lanes = kStripsPerLine; lanes < kWarpSize; lanes *= 2)
      amax = Larger{}(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
    if (threadIdx.x % kWarpSize < kStripsPerLine) patches_[threadIdx.x / kWarpSize][own_strip()] = amax;
    __syncthreads();
  }

  __device__ float around_strips(bool columns) const {
    const int warp = threadIdx.x / kWarpSize;
    if constexpr (block_length(kBlocks) == kStrip)
      return columns ? patches_[own_strip()][warp] : patches_[warp][own_strip()];
    const int row = threadIdx.x % kWarpSize / kStripsPerLine * 2;
    return warp_reduce<Larger>(Larger{}(patches_[row][own_strip()], patches_[row + 1][own_strip()]));
  }

 private:
  using Larger = LargerFor<kBlocks>;

  float patches_[kStripsPerLine][kStripsPerLine];
};

template <class W, bool kColumnwise, class T>
__device__ void write_lines(const BlockParams& p, const StagedTile<T>& tile, const TilePlace& place,
                            const SquareAmax<W::kBlocks>& squares) {
  constexpr Blocks kBlocks = W::kBlocks;
  constexpr bool kColumns = kColumnwise != W::kTransposed;  // Of the tile.
  constexpr int kLanes = block_length(kBlocks) / kStrip;
  using Larger = LargerFor<kBlocks>;
  const BlockLines& out = kColumnwise ? p.columnwise : p.rowwise;
  const int64_t line = (kColumns ? place.first_col : place.first_row) + own_first_line();
  const uint64_t position = (kColumns ? place.first_row : place.first_col) + own_strip() * kStrip;
  const int64_t offset = position / codes_per_byte(kBlocks);
  // How many of this thread's strips have codes to write, and how many a scale.
  const int with_codes = offset < out.bytes ? (kColumns ? place.cols : place.rows) - own_first_line() : 0;
  int with_scale = own_strip() % kLanes == 0 && position < out.length ? with_codes : 0;
  if constexpr (block_height(kBlocks) > 1) with_scale = threadIdx.x == 0;

  uint8_t* codes = static_cast<uint8_t*>(out.codes.data) + line * out.codes.stride + offset;
  auto* scale = &out.scales.at<kBlocks>(line, position);
  uint64_t counter = noise_counter(out, line, position);
  const float square_amax = W::kSquare ? squares.around_strips(kColumns) : 0.0F;
  const StripEncoder<W> encode{p, out};
  tile.template each_strip<kColumns>([&](int i, Strip x) {
    if constexpr (kColumnwise && W::kHadamard) {
      random_hadamard(x.values);
      x = unpack(pack<bf16>(x));
    }
    const float amax = W::kSquare ? square_amax : warp_reduce<Larger, kLanes>(strip_amax<Larger>(x));
    const auto encoded = encode(x, amax, counter);
    if (i < with_codes) store(codes, 0, encoded.codes);
    if (i < with_scale) *scale = encoded.scale;
    codes += out.codes.stride;
    scale += out.scales.line_stride;
    counter += strips_in_line(out);
  });
}

template <class Producer, class T, class W, class Crew>
__device__ __forceinline__ void write_block_tile(const Crew& crew, const typename Producer::Params& inputs,
                                                 const BlockParams& p, TilePlace place) {
  __shared__ SquareAmax<W::kBlocks> squares[Producer::kHalves];
  stage<Producer, T, W::kPlain, W::kSums>(crew, inputs, p, place);
#pragma unroll 1
  for (int h = 0; h < Producer::kHalves; ++h, place.first_col += p.cols) {
    const auto& tile = crew.template room<StagedTile<T>>(h);
    if constexpr (W::kSquare) squares[h].measure(tile);
    if constexpr (W::kRowwise) write_lines<W, false>(p, tile, place, squares[h]);
    if constexpr (W::kColumnwise) write_lines<W, true>(p, tile, place, squares[h]);
  }
}

template <class Producer, class T, class W>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks<Producer>)
    write_blocks(const __grid_constant__ typename Producer::Params inputs,
                 const __grid_constant__ BlockParams p) {
  wait_for_earlier_kernels();
  write_block_tile<Producer, T, W>(WholeBlock{}, inputs, p, TilePlace::of(blockIdx.x, p.rows, p.cols));
}

template <class Producer, class T, class W>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks<Producer>)
    grouped_write_blocks(const __grid_constant__ typename Producer::Params inputs,
                         const __grid_constant__ BlockParams p, const __grid_constant__ Grouping grouping) {
  wait_for_earlier_kernels();
  const auto [group, place] = GroupedPlace::of(blockIdx.x, grouping.groups, p.cols);
  if (group.index < grouping.groups.count)
    write_block_tile<Producer, T, W>(WholeBlock{}, inputs, grouping.of_group(p, group, W::kBlocks), place);
}

// Raises NVFP4's amaxes of the values and of their transform.
template <class Producer, class T, bool kTransposed>
__device__ __forceinline__ void measure_tile(const typename Producer::Params& inputs, const BlockParams& p,
                                             const TilePlace& place) {
  const WholeBlock crew;
  stage<Producer, T, false, false>(crew, inputs, p, place);
  float plain = 0.0F;
  float transformed = 0.0F;
#pragma unroll 1
  for (int h = 0; h < Producer::kHalves; ++h) {
    crew.room<StagedTile<T>>(h).template each_strip<!kTransposed>([&](int, Strip x) {
      plain = fmaxf(plain, strip_amax<Max>(x));
      random_hadamard(x.values);
      transformed = fmaxf(transformed, strip_amax<Max>(x));
    });
  }
  raise_amax<kTileThreads>(p.rowwise.amax, plain);
  __syncthreads();  // The two calls share their memory.
  // Rounding is monotonic, so it can wait until the maximum is known.
  raise_amax<kTileThreads>(p.columnwise.amax, unpack(pack<bf16>(Floats<1>{transformed}))[0]);
}

// It takes the tiles backwards: the last were written most recently, and write_blocks() begins with the
// first, so both find some in L2.
template <class Producer, class T, bool kTransposed>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks<Producer>)
    measure_hadamard(const __grid_constant__ typename Producer::Params inputs,
                     const __grid_constant__ BlockParams p) {
  wait_for_earlier_kernels();
  measure_tile<Producer, T, kTransposed>(inputs, p, TilePlace::of(tile_index(true), p.rows, p.cols));
}

template <class Producer, class T, bool kTransposed>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks<Producer>)
    grouped_measure_hadamard(const __grid_constant__ typename Producer::Params inputs,
                             const __grid_constant__ BlockParams p,
                             const __grid_constant__ Grouping grouping) {
  wait_for_earlier_kernels();
  const auto [group, place] = GroupedPlace::of(tile_index(true), grouping.groups, p.cols);
  if (group.index < grouping.groups.count)
    measure_tile<Producer, T, kTransposed>(inputs, grouping.of_group(p, group, Blocks::kNone), place);
}

}  // namespace ng

// What the writers' kernels share.
//
// A producer is a struct with:
//   Params, Loaded, kWidth, kHalves
//   Producer{params, col}               what a thread needs for its columns
//   fetch(row) -> Loaded                the loads from global memory, still packed
//   produce(loaded, row, Floats* y)     kWidth values for each half
//   kShuffles, if whole warps must call produce(), past the matrix's edges too
//   gather(params, place), if the whole block has to bring something to shared memory first
//   kLeastBlocks on a multiprocessor, if the compiler would spend too many registers to keep memory busy
#pragma once

#include "ops/quantize/grouping_params.h"
#include "runtime/cuda/overlap.cuh"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <class Producer>
inline constexpr bool kShuffles = requires { Producer::kShuffles; };

template <class Producer>
inline constexpr bool kGathers = requires { Producer::gather; };

template <class Producer>
inline constexpr int kLeastBlocks = 0;
template <class Producer>
  requires requires { Producer::kLeastBlocks; }
inline constexpr int kLeastBlocks<Producer> = Producer::kLeastBlocks;

// A tensor's first pass takes the last tiles first, since L2 still holds what the kernel before wrote last.
// A second pass turns round, for the same reason.
__device__ inline uint32_t tile_index(bool descends) {
  return descends ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

struct TilePlace {
  int64_t first_row;
  int64_t first_col;
  int rows;
  int cols;
  int64_t origin = 0;  // The producer's row for the writer's row 0, which is a group's first.

  // Tiles are numbered row by row.
  __device__ static TilePlace of(uint32_t index, int64_t all_rows, int64_t all_cols) {
    const auto col_tiles = static_cast<uint32_t>(ceil_div(all_cols, kTileSize));
    const int64_t row = int64_t{index / col_tiles} * kTileSize;
    const int64_t col = int64_t{index % col_tiles} * kTileSize;
    return {row, col, static_cast<int>(min(all_rows - row, int64_t{kTileSize})),
            static_cast<int>(min(all_cols - col, int64_t{kTileSize}))};
  }
};

// A tile of a grouped matrix. Tiles are numbered as if each group were padded to whole ones.
struct GroupedPlace {
  Group group;
  TilePlace place;  // Within the group.

  __device__ static GroupedPlace of(uint32_t index, const GroupsRef& groups, int64_t all_cols) {
    const auto col_tiles = static_cast<uint32_t>(ceil_div(all_cols, kTileSize));
    const Group group = groups.owner(index / col_tiles);
    TilePlace place = TilePlace::of(index - group.first_tile * col_tiles, group.rows, all_cols);
    place.origin = group.first_row;
    return {group, place};
  }
};

// A crew is the kTileThreads threads that write a tile, with their shared memory. This one is a whole block,
// which column sums and square blocks need.
struct WholeBlock {
  __device__ float scale(const WriterParams& p) const { return writer_scale(p); }
  __device__ void sync() const { __syncthreads(); }
  __device__ void sync_and_raise(float* amax, float value) const { raise_amax<kTileThreads>(amax, value); }

  template <class Tile>
  __device__ Tile& room(int half) const {
    extern __shared__ uint4 tile_memory[];
    return reinterpret_cast<Tile*>(tile_memory)[half];
  }
};

// Adds up the threads' shares of each column of a tile, and writes `cols` sums.
template <int V>
__device__ void write_column_sums(const Floats<V>& share, float* sums, int cols) {
  constexpr int kShares = kTileThreads * V / kTileSize;
  __shared__ Packed<float, V> shares[kTileThreads];
  __syncthreads();  // The other half may still be reading.
  shares[threadIdx.x] = pack<float>(share);
  __syncthreads();
  if (threadIdx.x >= cols) return;
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < kShares; ++i)
    sum += reinterpret_cast<const float*>(shares)[i * kTileSize + threadIdx.x];
  sums[threadIdx.x] = sum;
}

}  // namespace ng

// One tile of one signal in shared memory. Memory moves in and out in whole lines, whichever samples a lane
// works on, and the run before the tile gives the projection its past.
#pragma once

#include "ops/modal/modal_mixer_params.h"
#include "ops/modal/values.cuh"
#include "runtime/cuda/mma.cuh"

namespace ng {

// A lane's two runs.
template <class R>
using Samples = Values<R, 2 * kModalRun>;

template <class T>
class alignas(128) TileRow {
 public:
  using Run = Values<Real<T>, kModalRun>;

  // Indices go down to those of one run before the tile.
  __device__ T& sample(int index) { return unit<T>(index); }

  __device__ Run run(int index) const {
    Packed<T, kModalRun> packed;
#pragma unroll
    for (int v = 0; v < kRunVectors; ++v)
      reinterpret_cast<uint4*>(&packed)[v] = vectors_[place(index * kRunVectors + v)];
    return widen(packed);
  }

  __device__ void set_run(int index, const Run& values) {
    const Packed<T, kModalRun> packed = narrow<T>(values);
#pragma unroll
    for (int v = 0; v < kRunVectors; ++v)
      vectors_[place(index * kRunVectors + v)] = reinterpret_cast<const uint4*>(&packed)[v];
  }

  // Starts to fetch a whole tile that is aligned, and the run before it if kPast is not zero.
  template <int kPast>
  __device__ void fetch_whole(const T* tile) {
    const uint4* source = reinterpret_cast<const uint4*>(tile) + lane();
#pragma unroll
    for (int v = 0; v < kVectors; v += kWarpSize) copy_async(&vectors_[place(v + lane())], source + v);
    if (kPast > 0 && lane() < kRunVectors)
      copy_async(&vectors_[place(lane() - kRunVectors)], source - kRunVectors);
  }

  // Starts to fetch `count` samples, with zeros after them, and `past` samples that end at `past_end`, or
  // zeros if that is null. Uses the widest moves that the tile's address allows. Inlined, its addresses would
  // be kept in registers from tile to tile.
  __device__ __noinline__ void fetch(const T* tile, int count, int past, const T* past_end) {
    const int bytes = count * sizeof(T);
    if (is_aligned(tile)) {
      fetch_in<uint4>(tile, bytes);
    } else if (sizeof(T) >= 4 || reinterpret_cast<uint64_t>(tile) % 4 == 0) {
      fetch_in<uint32_t>(tile, bytes);
    } else {
      constexpr int kEach = kModalTile / kWarpSize;
      T samples[kEach];
#pragma unroll
      for (int k = 0; k < kEach; ++k)
        samples[k] = k * kWarpSize + lane() < count ? tile[k * kWarpSize + lane()] : T{};
#pragma unroll
      for (int k = 0; k < kEach; ++k) sample(k * kWarpSize + lane()) = samples[k];
    }
    if (lane() < past) sample(-1 - lane()) = past_end == nullptr ? T{} : past_end[-1 - lane()];
  }

  __device__ void flush_whole(T* tile) const {
#pragma unroll
    for (int v = 0; v < kVectors; v += kWarpSize)
      reinterpret_cast<uint4*>(tile)[v + lane()] = vectors_[place(v + lane())];
  }

  __device__ __noinline__ void flush(T* tile, int count) {
    int done = 0;
    if (is_aligned(tile)) {
      done = flush_in<uint4>(tile, 0, count);
    } else if (sizeof(T) == 2 && reinterpret_cast<uint64_t>(tile) % 4 == 0) {
      done = flush_in<uint32_t>(tile, 0, count);
    }
    flush_in<T>(tile, done, count);
  }

 private:
  static constexpr int kVectors = kModalTile * sizeof(T) / 16;
  static constexpr int kRunVectors = kModalRun * sizeof(T) / 16;
  static constexpr int kLine = 8;  // Vectors that span the banks.

  // Permutes each line, so that neither scanner's runs meet in a bank, at any size of T.
  __device__ static int place(int vector) {
    const int line = vector >> 3;
    return kLine + (vector ^ (line & 7) ^ (line & 1) << 2);
  }

  template <class Unit>
  __device__ Unit& unit(int index) {
    constexpr int kPerVector = 16 / sizeof(Unit);
    const int within = index & (kPerVector - 1);
    return reinterpret_cast<Unit*>(&vectors_[place((index - within) / kPerVector)])[within];
  }

  template <class Unit>
  __device__ void fetch_in(const T* tile, int bytes) {
    constexpr int kSize = sizeof(Unit);
#pragma unroll 4
    for (int i = lane(); i < kVectors * 16 / kSize; i += kWarpSize) {
      const int present = min(max(bytes - i * kSize, 0), kSize);
      copy_async<kSize>(&unit<Unit>(i), reinterpret_cast<const Unit*>(tile) + (present > 0 ? i : 0), present);
    }
  }

  // Writes the whole units among samples [first, count), and returns where they end.
  template <class Unit>
  __device__ int flush_in(T* tile, int first, int count) {
    const int end = count * sizeof(T) / sizeof(Unit);
#pragma unroll 4
    for (int i = first + lane(); i < end; i += kWarpSize) reinterpret_cast<Unit*>(tile)[i] = unit<Unit>(i);
    return end * sizeof(Unit) / sizeof(T);
  }

  uint4 vectors_[kLine + kVectors];
};

}  // namespace ng

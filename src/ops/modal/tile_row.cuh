// One tile of one signal in shared memory. Memory moves in and out in whole lines, whichever samples a lane
// works on, and the run before the tile gives the projection its past.
#pragma once

#include "ops/modal/modal_mixer_params.h"
#include "ops/modal/values.cuh"
#include "runtime/cuda/mma.cuh"

namespace ng {

// A lane's two runs.
template <class R>
using Samples = Vector<R, 2 * kModalRun>;

template <class T>
class alignas(16) TileRow {
 public:
  using Run = Vector<Real<T>, kModalRun>;

  // Indices go down to those of one run before the tile.
  __device__ static int byte_of(int index) { return kLine + place(index * int{sizeof(T)}); }
  __device__ T& sample(int index) { return *reinterpret_cast<T*>(bytes_ + byte_of(index)); }

  __device__ Run run(int index) {
    Packed<T, kModalRun> packed;
#pragma unroll
    for (int v = 0; v < kRunBytes / 16; ++v)
      reinterpret_cast<uint4*>(&packed)[v] = at<uint4>(place(index * kRunBytes) ^ 16 * v);
    return widen<Run>(packed);
  }

  __device__ void set_run(int index, const Run& values) {
    const Packed<T, kModalRun> packed = narrow<T>(values);
#pragma unroll
    for (int v = 0; v < kRunBytes / 16; ++v)
      at<uint4>(place(index * kRunBytes) ^ 16 * v) = reinterpret_cast<const uint4*>(&packed)[v];
  }

  // Starts to fetch a whole tile that is aligned to a Unit, and perhaps the run before it.
  template <class Unit>
  __device__ void fetch_whole(const T* tile, bool with_past) {
    fetch_in<Unit>(tile, kBytes, with_past);
  }

  template <class Unit>
  __device__ void flush_whole(T* tile) {
    flush_in<Unit>(tile, kBytes);
  }

  // The same for `count` samples, with zeros after them, in the widest moves that address and size allow. If
  // these were inlined, their addresses would hold registers from tile to tile.
  __device__ __noinline__ void fetch(const T* tile, int count, bool with_past) {
    const int bytes = count * sizeof(T);
    if (is_aligned(tile) && bytes % 16 == 0) return fetch_in<uint4>(tile, bytes, with_past);
    if (starts_at_word(tile) && bytes % 4 == 0) return fetch_in<uint32_t>(tile, bytes, with_past);
    // No asynchronous copy is as narrow as one of these samples.
    const T past = with_past && lane() < kModalRun ? tile[-1 - lane()] : T{};
    T samples[kModalTile / kWarpSize];
    for_each_unit<T>(
        [&](int k, int byte, T&) { samples[k] = byte < bytes ? tile[k * kWarpSize + lane()] : T{}; });
    for_each_unit<T>([&](int k, int, T& unit) { unit = samples[k]; });
    if (with_past && lane() < kModalRun) sample(-1 - lane()) = past;
  }

  __device__ __noinline__ void flush(T* tile, int count) {
    const int bytes = count * sizeof(T);
    if (is_aligned(tile) && bytes % 16 == 0) return flush_in<uint4>(tile, bytes);
    if (sizeof(T) < 4 && starts_at_word(tile) && bytes % 4 == 0) return flush_in<uint32_t>(tile, bytes);
    flush_in<T>(tile, bytes);
  }

 private:
  static constexpr int kBytes = kModalTile * sizeof(T);
  static constexpr int kRunBytes = kModalRun * sizeof(T);
  static constexpr int kLine = 128;  // Bytes that span the banks.

  __device__ static bool starts_at_word(const T* tile) {
    return sizeof(T) >= 4 || reinterpret_cast<uint64_t>(tile) % 4 == 0;
  }

  // Permutes the vectors of each line, so that neither scanner's runs meet in a bank, at any size of T.
  // place(a ^ b) is place(a) ^ place(b).
  __device__ static constexpr int place(int byte) { return byte ^ (byte >> 3 & 0x70) ^ (byte >> 1 & 0x40); }

  template <class Unit>
  __device__ Unit& at(int placed) {
    return *reinterpret_cast<Unit*>(bytes_ + kLine + placed);
  }

  // Calls visit(k, its byte in the tile, the unit) on this lane's units, which are every 32nd.
  template <class Unit, class Visit>
  __device__ void for_each_unit(Visit visit) {
    constexpr int kStep = kWarpSize * sizeof(Unit);
    const int own = lane() * sizeof(Unit);
#pragma unroll
    for (int k = 0; k < kBytes / kStep; ++k) {
      const int placed = place(k * kStep);
      visit(k, k * kStep + own, at<Unit>((place(own) ^ placed % kLine) + placed / kLine * kLine));
    }
  }

  template <class Unit>
  __device__ __forceinline__ void fetch_in(const T* tile, int bytes, bool with_past) {
    constexpr int kSize = sizeof(Unit);
    const Unit* source = reinterpret_cast<const Unit*>(tile) + lane();
    for_each_unit<Unit>(
        [&](int k, int byte, Unit& unit) { copy_async<kSize>(&unit, source + k * kWarpSize, byte < bytes); });
    if (with_past && lane() < kRunBytes / kSize)
      copy_async<kSize>(&at<Unit>(place(lane() * kSize - kRunBytes)), source - kRunBytes / kSize);
  }

  template <class Unit>
  __device__ __forceinline__ void flush_in(T* tile, int bytes) {
    Unit* destination = reinterpret_cast<Unit*>(tile) + lane();
    for_each_unit<Unit>([&](int k, int byte, const Unit& unit) {
      if (byte < bytes) destination[k * kWarpSize] = unit;
    });
  }

  char bytes_[kLine + kBytes];
};

}  // namespace ng

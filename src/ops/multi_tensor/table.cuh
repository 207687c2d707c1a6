// A block's way through its chunk of a TensorTable.
//
// A thread takes runs of four elements, kTableSweep apart. A chunk that is whole and aligned in every list
// moves each run with one instruction; any other goes element by element, in the same arrangement.
#pragma once

#include "ops/multi_tensor/table_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

// A run as it was loaded. Kernels load all of theirs before they read the first.
template <class T>
struct ListedRun {
  Packed<T, kTableRun> packed;
  float scale;

  __device__ Floats<kTableRun> values() const {
    Floats<kTableRun> x = unpack(packed);
    if constexpr (kTakesScales<T>) {
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) x[i] *= scale;
    }
    return x;
  }
};

template <>
struct ListedRun<none> {
  __device__ Floats<kTableRun> values() const { return {}; }
};

// One thread's place in a row. Elements past the row's end read as zero, and are not written.
template <bool kWhole>
struct TableCursor {
  int64_t index;
  int64_t size;

  __device__ TableCursor run(int number) const { return {index + number * kTableSweep, size}; }
  __device__ bool has(int i) const { return kWhole || index + i < size; }

  template <class T>
  __device__ ListedRun<T> read(const ListedArray& array) const {
    ListedRun<T> run{};
    if constexpr (kPresent<T> && kWhole) {
      run.packed = load<T, kTableRun>(array.data, index);
    } else if constexpr (kPresent<T>) {
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) {
        if (!has(i)) continue;
        const T element = static_cast<const T*>(array.data)[index + i];
        if constexpr (kSame<T, float>) {
          run.packed.words[i] = bits_of(element);
        } else {
          run.packed.words[i * sizeof(T) / 4] |= uint32_t{element.bits} << (8 * sizeof(T) * i % 32);
        }
      }
    }
    if constexpr (kTakesScales<T>) {
      run.scale = array.scales != nullptr && has(0) ? array.scales[index / kScaledBlock] : 1.0F;
    }
    return run;
  }

  template <class T>
  __device__ void write_bits(const ListedArray& array, const Packed<T, kTableRun>& packed) const {
    if constexpr (kWhole) {
      store_global(array.data, index, packed);
    } else {
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) {
        if (!has(i)) continue;
        T& element = static_cast<T*>(array.data)[index + i];
        if constexpr (kSame<T, float>) {
          element = float_of(packed.words[i]);
        } else {
          element.bits = packed.words[i * sizeof(T) / 4] >> (8 * sizeof(T) * i % 32);
        }
      }
    }
  }

  // The whole warp must call, since it may choose a scale together.
  template <class T, class Rounding = NearestRounding>
  __device__ void write(const ListedArray& array, Floats<kTableRun> x, const Rounding& rounding = {}) const {
    if constexpr (kTakesScales<T>) {
      if (array.scales != nullptr) {
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < kTableRun; ++i) largest = max(largest, has(i) ? magnitude_bits(x[i]) : 0);
        const float scale = scale_of_block<T>(__reduce_max_sync(kWholeWarp, largest));
        if (threadIdx.x % kWarpSize == 0 && has(0)) array.scales[index / kScaledBlock] = scale;
#pragma unroll
        for (int i = 0; i < kTableRun; ++i) x[i] *= inverse_of_power(scale);
      }
    }
    if constexpr (kPresent<T>) {
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) x[i] = rounding.template apply<T>(x[i], index + i);
      write_bits(array, pack<T>(x));
    }
  }
};

// Calls body(arrays, cursor) for this block's chunk. The lists have the types Ts.
template <int kRuns, class... Ts, class Body>
__device__ void visit_chunk(const TensorTable<sizeof...(Ts)>& table, Body body) {
  constexpr int kChunk = kRuns * kTableSweep;
  const int number = table.row_of(blockIdx.x);
  const auto& row = table.rows[number];
  const int64_t begin = int64_t{blockIdx.x - table.first_chunks[number]} * kChunk;
  int list = 0;
  uint64_t misaligned = 0;
  ((misaligned |= reinterpret_cast<uint64_t>(row.arrays[list++].data) % (kTableRun * sizeof(Ts))), ...);
  const int64_t index = begin + threadIdx.x * kTableRun;
  if (misaligned == 0 && begin + kChunk <= row.size) {
    body(row.arrays, TableCursor<true>{index, row.size});
  } else {
    body(row.arrays, TableCursor<false>{index, row.size});
  }
}

}  // namespace ng

// The CPU's way through a TensorTable: a task for each chunk, which it takes a stretch at a time.
#pragma once

#include <algorithm>
#include <array>

#include "ops/multi_tensor/table_params.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {

inline constexpr int kStretchSize = 8 * kScaledBlock;
using StretchValues = std::array<float, kStretchSize>;

// Elements [begin, begin + count) of one row.
struct TableStretch {
  const ListedArray* arrays;
  const DType* dtypes;
  int chunk;
  int64_t begin;
  int64_t count;

  bool has(int list) const { return arrays[list].data != nullptr; }
  // An absent list reads as zeros, and is not written. Writing overwrites `values`.
  void read(int list, StretchValues& values) const;
  void write(int list, StretchValues& values) const;
  void write(int list, StretchValues& values, UnbiasedRounding rounding) const;
};

template <int kLists, class Body>
void for_each_stretch(const TensorTable<kLists>& table, Body body) {
  cpu::parallel_for(table.chunks(), [&](int64_t task) {
    const int chunk = static_cast<int>(task);
    const int number = table.row_of(chunk);
    const auto& row = table.rows[number];
    const int64_t first = (task - table.first_chunks[number]) * table.chunk_size;
    const int64_t end = std::min(first + table.chunk_size, row.size);
    for (int64_t begin = first; begin < end; begin += kStretchSize) {
      body(
          TableStretch{row.arrays, table.dtypes, chunk, begin, std::min<int64_t>(kStretchSize, end - begin)});
    }
  });
}

}  // namespace ng::ops

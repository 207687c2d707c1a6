#pragma once

#include "ops/grouped/groups_params.h"

namespace ng {

// Both kernels move units of 1 to 16 bytes, which their sizes and strides count.
inline constexpr int kMoveThreads = 256;
inline constexpr int kRegroupRows = 8;  // A block's, one for each warp.

struct RegroupParams {
  GroupsRef from;
  GroupsRef to;
  const void* x;
  void* out;
  int64_t x_stride;
  int64_t out_stride;
  int64_t cols;

  // Writes every `step`th unit of row `row` of the group `g` of `to`, from unit `first` on.
  template <class Unit>
  NG_PORTABLE void move(const Group& g, int row, int first, int step) const {
    const Group source = from[g.index];
    Unit* __restrict__ written = static_cast<Unit*>(out) + (g.first_row + row) * out_stride;
    if (row >= source.rows) {
      for (int64_t col = first; col < cols; col += step) written[col] = {};
      return;
    }
    const Unit* __restrict__ read = static_cast<const Unit*>(x) + (source.first_row + row) * x_stride;
    for (int64_t col = first; col < cols; col += step) written[col] = read[col];
  }
};

struct StackParams {
  void* out;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
  int64_t out_group_stride;
  int64_t out_row_stride;
  int64_t out_col_stride;
  MatrixList list;

  template <class Unit>
  NG_PORTABLE void move(int64_t group, int64_t row, int64_t col) const {
    static_cast<Unit*>(out)[group * out_group_stride + row * out_row_stride + col * out_col_stride] =
        static_cast<const Unit*>(list.data[group])[row * row_stride + col * col_stride];
  }
};

template <int kBytes>
struct alignas(kBytes) MoveUnit {
  uint8_t bytes[kBytes];  // NOLINT(*-c-arrays)
};

}  // namespace ng

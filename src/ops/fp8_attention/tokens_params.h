#pragma once

#include "core/divisor.h"
#include "ops/attention/spans_params.h"

namespace ng {

struct TokensParams {
  HeadsRef heads;
  Divisor length;
  int64_t head_size;
  const uint8_t* real_rows;  // These two may be null.
  const float* factor;

  // In elements. An element's offset is the sum of these two.
  NG_PORTABLE int64_t row_offset(int64_t row) const {
    const int batch = length.quotient(static_cast<int>(row));
    return heads.offset(batch, 0, static_cast<int>(row) - batch * length.value);
  }
  NG_PORTABLE int64_t col_offset(int64_t col) const {
    return col / head_size * heads.head_stride + col % head_size;
  }
};

struct RealRowsParams {
  Side side;
  int64_t sequences;
  int64_t count;              // Of the rows of all sequences, with their padding.
  const int32_t* page_table;  // As in AttentionParams.
  int64_t page_size;
  int64_t pages;
  uint8_t* flags;  // Zeros at first.

  NG_PORTABLE void mark(int64_t index) const {
    const int64_t batch = index / side.rows;
    const int64_t row = index % side.rows;
    if (!is_in_span(side, sequences, batch, row) || side.is_hole(batch, row)) return;
    if (page_table != nullptr)
      index = clamped(page_table[index / page_size], 0, pages - 1) * page_size + row % page_size;
    flags[index] = 1;
  }
};

}  // namespace ng

#pragma once

#include "ops/integers_params.h"

namespace ng {

// Where each of some packed sequences begins, and then where the last one ends.
struct Offsets {
  const void* data;
  int64_t stride;
  int64_t sequences;
  int64_t tokens;
  int64_t most_length;
  bool is_int32;

  NG_PORTABLE int64_t operator[](int64_t i) const { return integer_at(data, is_int32, i * stride); }

  // The offsets are valid if this holds from 0 to `sequences`.
  NG_PORTABLE bool is_valid_at(int64_t i) const {
    const int64_t offset = (*this)[i];
    if (i == sequences && offset != tokens) return false;
    if (i == 0) return offset == 0;
    const int64_t before = (*this)[i - 1];
    return before >= 0 && before <= offset && offset - before <= most_length;
  }
};

inline constexpr int kFillThreads = 1024;

struct FillIfParams {
  const int* flag;
  bool if_set;  // Or else if it is zero.
  float value;
  void* data;
  int64_t rows;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
};

}  // namespace ng

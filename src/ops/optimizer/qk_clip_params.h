#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "core/formats.h"

namespace ng {

inline constexpr int kClipThreads = 256;
inline constexpr int kClipSlices = 8;  // The blocks that share a head's rows.
inline constexpr int kClipParts = 128;

struct ClippedPart {
  void* data;  // At the first head's first row.
  const float* max_logit;
  int64_t cols;
  int64_t row_stride;
  int64_t col_stride;
  int64_t group_rows;
  int heads;
  int heads_in_group;
  int head_size;
  float exponent;
  DType dtype;

  NG_PORTABLE float factor(int head, float threshold) const {
    const float largest = max_logit[head];
    return largest > threshold && largest <= kFloatMax ? powf(threshold / largest, exponent) : 1.0F;
  }

  NG_PORTABLE int64_t start_of(int head, int row) const {
    return (head / heads_in_group * group_rows + int64_t{head % heads_in_group} * head_size + row) *
           row_stride;
  }
};

struct QkClipParams {
  float threshold;
  int count;
  int most_heads;
  ClippedPart parts[kClipParts];
};

struct RaiseMaxLogitParams {
  const float* latest;
  float* running;
  int64_t heads;
};

}  // namespace ng

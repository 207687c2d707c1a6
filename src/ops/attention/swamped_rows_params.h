#pragma once

#include "ops/attention/attention_params.h"

namespace ng {

inline constexpr int kSwampedRowThreads = 256;

// Below this, neighbouring FP32 numbers differ by more than 1.
inline constexpr float kLeastLogSumExp = -16777216.0F;

struct SwampedRowsParams {
  float* log_sum_exp;  // Contiguous [batch, heads, queries].
  int64_t count;       // Of its elements.
  int64_t heads;
  int64_t queries;
  HeadsRef out;
  int64_t words;  // The 16-bit words in a head of `out`.
  int64_t words_per_element;
  float cleared;  // What a swamped row's log_sum_exp becomes.

  NG_PORTABLE uint16_t* head_of(int64_t index) const {
    const int64_t offset = out.offset(index / queries / heads, index / queries % heads, index % queries);
    return static_cast<uint16_t*>(out.first.data) + offset * words_per_element;
  }
};

}  // namespace ng

#pragma once

#include "ops/multi_tensor/table_params.h"

namespace ng {

inline constexpr int kListScaleRuns = 4;
inline constexpr int kListNormRuns = 8;
inline constexpr int kListNormThreads = 1024;
inline constexpr int kListNormRanges = 512;

struct ListFactor {
  float constant;
  const float* tensor;
  int* not_finite;

  NG_PORTABLE float value() const { return tensor == nullptr ? constant : constant * *tensor; }
  NG_PORTABLE void report(uint32_t largest_bits) const {
    if (not_finite != nullptr && largest_bits >= kInfinityBits) *not_finite = 1;
  }
};

struct ListScaleParams {
  ListFactor factor;
  TensorTable<2> table;
};

struct ListCastParams {
  struct Numbers {
    const float* scale;
    float* amax;
    float* scale_inv;
  };

  Numbers numbers[kTableRows];  // For each row of the table.
  TensorTable<2> table;
};

struct ListSquaresParams {
  ListFactor factor;
  float* sums;  // One for each chunk.
  TensorTable<1> table;
};

// Each norm is the root of the total of a range of `sums`.
struct ListNormParams {
  struct Range {
    int begin;
    int end;
    float* norm;
  };

  ListFactor factor;
  const float* sums;
  int count;
  Range ranges[kListNormRanges];
};

}  // namespace ng

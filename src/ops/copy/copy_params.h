#pragma once

#include "core/portable.h"

namespace ng {

inline constexpr int kMostCopyAxes = 8;
inline constexpr int kCopyThreads = 256;
inline constexpr int kCopyRunsPerThread = 4;

struct CopyParams {
  const void* source;
  void* destination;
  DType source_dtype;
  DType destination_dtype;
  int rank;
  int64_t count;
  // Innermost axis first.
  int64_t shape[kMostCopyAxes];
  int64_t source_strides[kMostCopyAxes];
  int64_t destination_strides[kMostCopyAxes];
};

struct CopyOffsets {
  int64_t source;
  int64_t destination;
};

NG_PORTABLE CopyOffsets offsets_of(const CopyParams& p, int rank, int64_t element) {
  CopyOffsets offsets{0, 0};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t outer = axis + 1 < rank ? element / p.shape[axis] : 0;
    const int64_t index = element - outer * p.shape[axis];
    offsets.source += index * p.source_strides[axis];
    offsets.destination += index * p.destination_strides[axis];
    element = outer;
  }
  return offsets;
}

}  // namespace ng

#pragma once

#include "ops/conv/offsets_params.h"

namespace ng {

inline constexpr int kSequenceThreads = 1024;

struct SequenceParams {
  const int32_t* ids;  // If null, the offsets count.
  int64_t ids_batch_stride;
  int64_t ids_time_stride;
  Offsets offsets;
  int* refused;
  uint32_t* numbers;
  int64_t numbers_stride;
  int64_t batch;
  int64_t length;
};

NG_PORTABLE uint32_t sequence_number(const SequenceParams& p, int64_t batch, int64_t time) {
  if (p.ids != nullptr) {
    const int32_t id = p.ids[batch * p.ids_batch_stride + time * p.ids_time_stride];
    return id < 0 ? 0 : static_cast<uint32_t>(id) + 1;
  }
  // The first offset past the token.
  int64_t low = 1;
  for (int64_t high = p.offsets.sequences; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (p.offsets[middle] > time) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return static_cast<uint32_t>(low);
}

}  // namespace ng

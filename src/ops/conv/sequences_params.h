#pragma once

#include "ops/conv/offsets_params.h"
#include "ops/integers_params.h"
#include "ops/search_params.h"

namespace ng {

inline constexpr int kSequenceThreads = 1024;

inline constexpr int64_t kLargestSequenceId = 0x7fffffff;

struct SequenceParams {
  const void* ids;  // If null, the offsets count.
  bool ids_are_int32;
  int64_t ids_batch_stride;
  int64_t ids_time_stride;
  Offsets offsets;
  int* refused;
  uint32_t* numbers;
  int64_t numbers_stride;
  int64_t batch;
  int64_t length;
};

NG_PORTABLE int64_t sequence_id(const SequenceParams& p, int64_t batch, int64_t time) {
  return integer_at(p.ids, p.ids_are_int32, batch * p.ids_batch_stride + time * p.ids_time_stride);
}

NG_PORTABLE uint32_t sequence_number(const SequenceParams& p, int64_t batch, int64_t time) {
  if (p.ids != nullptr) {
    const int64_t id = sequence_id(p, batch, time);
    return id < 0 ? 0 : static_cast<uint32_t>(id) + 1;
  }
  // The first offset past the token.
  return static_cast<uint32_t>(
      partition_index<int64_t>(1, p.offsets.sequences, [&](int64_t i) { return p.offsets[i] <= time; }));
}

}  // namespace ng

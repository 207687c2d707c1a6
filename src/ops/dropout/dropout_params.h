#pragma once

#include "core/divisor.h"
#include "core/philox.h"
#include "ops/search_params.h"

namespace ng {

// One Philox call serves this many neighbouring columns.
inline constexpr int kDrawsPerCall = 8;

struct DropoutParams {
  MatrixRef x;
  MatrixRef bias;
  MatrixRef residual;
  const int64_t* random_state;  // Null if nothing is dropped.
  int64_t calls_per_row;
  int64_t first_row;  // Among those that the masks cover.
  bool drops_elements;
  bool drops_samples;
  DropRate rate;
  DropRate path_rate;
  Divisor rows_per_sample;
  Divisor batch;
  const int32_t* starts;  // If set, the samples are this many packed sequences.
  int sequences;
  int shares;  // So many ranks each have an equal share of every sample.
  int first_row_in_share;
};

NG_PORTABLE RandomBits draws_at(const DropoutParams& p, int64_t row, int64_t col) {
  return philox(p.random_state, (p.first_row + row) * p.calls_per_row + col / kDrawsPerCall);
}

NG_PORTABLE int sample_of(const DropoutParams& p, int row) {
  if (p.starts == nullptr) return p.batch.remainder(p.rows_per_sample.quotient(row));
  return partition_index<int>(0, p.sequences, [&](int i) { return p.starts[i + 1] <= row * p.shares; });
}

// The draw of a row's sample. Those of elements never reach the upper half of the counters.
NG_PORTABLE uint32_t path_draw_at(const DropoutParams& p, int64_t row) {
  const int sample = sample_of(p, p.first_row_in_share + static_cast<int>(row));
  return philox(p.random_state, (uint64_t{1} << 63) + sample).half(0);
}

NG_PORTABLE float drop(const DropRate& rate, uint32_t draw, float value) {
  return draw < rate.threshold ? 0.0F : value * rate.keep_scale;
}

}  // namespace ng

#pragma once

#include "core/math.h"
#include "ops/attention/spans_params.h"

namespace ng {

inline constexpr int kPerHeadThreads = 256;

struct SlopesParams {
  int64_t heads;
  float* slopes;
};

// Press et al., 2022. With n the largest power of two up to `heads`, the first n slopes are 2^(-8k/n) for k
// from 1, and the rest lie halfway between those.
NG_PORTABLE float alibi_slope(int64_t head, int64_t heads) {
  int64_t n = 1;
  while (2 * n <= heads) n *= 2;
  const int64_t steps = head < n ? 8 * (head + 1) : 8 * (head - n) + 4;
  const float fraction = static_cast<float>(steps % n) / static_cast<float>(n);
  return float_of(static_cast<uint32_t>(127 - steps / n) << 23) * fast_exp(-fraction / kLog2E);
}

// A head's rows are reduced in chunks of this many, and then the chunks' results are.
inline constexpr int kRowsPerChunk = 256;

struct HeadReduction {
  int64_t rows;  // Of the whole batch.
  int64_t chunks;
  float* partials;  // [heads, chunks], on the GPU.
  void* result;
  int64_t result_stride;
  DType dtype;
};

// One query of a head, by its index among the rows of the whole batch.
struct QueryRow {
  int64_t batch;
  int64_t row;
  int64_t statistic;  // Its index in log_sum_exp and row_max.
  bool is_real;

  NG_PORTABLE QueryRow(const AttentionParams& p, int64_t head, int64_t index)
      : batch(index / p.queries.rows),
        row(index % p.queries.rows),
        statistic(p.row_of(batch, head, row)),
        is_real(is_in_span(p.queries, p.sequences, batch, row) && !p.queries.is_hole(batch, row)) {}
};

// A back end may give a query that sees no key the lowest finite number.
NG_PORTABLE float largest_score(const AttentionParams& p, const QueryRow& query) {
  const float score = p.row_max[query.statistic];
  return score <= -kFloatMax ? -float_of(kInfinityBits) : score;
}

// A real query's share of its sink's gradient. `delta` is its dot product of out and grad_out, which is 0
// where it sees no key, and its log_sum_exp may then be anything.
NG_PORTABLE float sink_term(const AttentionParams& p, int64_t head, const QueryRow& query, float delta) {
  return delta == 0 ? 0.0F : -delta * fast_exp(p.sinks[head] - p.log_sum_exp[query.statistic]);
}

}  // namespace ng

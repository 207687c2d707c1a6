#pragma once

#include "core/philox.h"

namespace ng {

// What a kernel sees of [batch, length, heads, head size], whose last axis is contiguous.
struct HeadsRef {
  MatrixRef first;       // The [length, head size] matrix of the first head of the first sequence or page.
  int64_t batch_stride;  // 0 for packed sequences.
  int64_t head_stride;

  // In elements from first.data.
  NG_PORTABLE int64_t offset(int64_t batch, int64_t head, int64_t row) const {
    return batch * batch_stride + head * head_stride + row * first.stride;
  }
};

// A value for each score. A stride is 0 along an axis that is broadcast.
struct ScoresRef {
  void* data;  // May be null.
  DType dtype;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t query_stride;
  int64_t key_stride;

  NG_PORTABLE int64_t offset(int64_t sequence, int64_t head, int64_t query, int64_t key) const {
    return sequence * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

NG_PORTABLE int64_t clamped(int64_t value, int64_t least, int64_t most) {
  if (value < least) return least;
  return value > most ? most : value;
}

// A sequence's rows from its first real one to its last. Spans lie inside the tensors, and packed ones follow
// each other without overlap, whatever the caller's lengths hold.
struct Span {
  int32_t first;
  int32_t length;
};

// The queries, or the keys.
struct Side {
  // Read these two through span(). Both are null if every row is real.
  const Span* spans;       // One a sequence, from a pass before.
  const int32_t* lengths;  // The caller's, where they need no such pass.
  int64_t rows;            // Of a sequence with its padding, of all packed ones, or of a sequence's pages.
  bool packed;
  const uint8_t* padding;  // Null, or contiguous [sequences, rows]: a span can have holes.

  NG_PORTABLE Span span(int64_t sequence) const {
    if (spans != nullptr) return spans[sequence];
    return {0, static_cast<int32_t>(lengths != nullptr ? clamped(lengths[sequence], 0, rows) : rows)};
  }
  NG_PORTABLE bool is_hole(int64_t sequence, int64_t row) const {
    return padding != nullptr && padding[sequence * rows + row] != 0;
  }
  // What a position adds to index a bias or a mask.
  NG_PORTABLE int64_t scores_origin(Span of) const { return packed ? 0 : of.first; }
};

// With a length added, a diagonal still fits in 32 bits.
inline constexpr int64_t kMostShift = int64_t{1} << 30;

// One Philox call serves a query and this many neighbouring keys.
inline constexpr int kKeysPerDraw = 8;

// A back end writes the rows of spans, with zeros in their holes. The op clears all others.
struct AttentionParams {
  int64_t sequences;
  int64_t query_heads;
  int64_t key_heads;
  int64_t group;  // Query heads to a key head.
  int64_t key_size;
  int64_t value_size;
  Side queries;
  Side keys;
  HeadsRef query;
  HeadsRef key;
  HeadsRef value;
  HeadsRef out;
  float* log_sum_exp;  // May be null in forward.
  float* row_max;      // Null, or each query's largest score, laid out like log_sum_exp. The op reduces it.

  // Null, or contiguous [sequences, pages_each]. Kernels clamp its entries to the `pages` that there are.
  const int32_t* page_table;
  int64_t pages_each;
  int64_t page_size;
  int64_t pages;

  // score = scale * q.k + bias_scale * bias - slope * |query + diagonal - key|
  float scale;
  float bias_scale;
  ScoresRef bias;
  ScoresRef hidden;
  const float* slopes;  // Null, or [sequences, query heads] with this stride between sequences.
  int64_t slopes_stride;
  const float* sinks;  // Null, or one logit a query head.
  int64_t left;        // The window. Where it has no bound, these exceed every length.
  int64_t right;
  bool bottom_right;
  const int32_t* shifts;        // Null, or one a sequence.
  const int64_t* random_state;  // Null without dropout.
  DropRate rate;

  // Backward. The op derives the sinks' gradient, for every back end, from out, grad_out and log_sum_exp.
  HeadsRef grad_out;
  HeadsRef grad_query;
  HeadsRef grad_key;
  HeadsRef grad_value;
  ScoresRef grad_bias;  // Summed over the broadcast axes in a fixed order. The back end writes all of it.

  // The index in log_sum_exp of a query's row, which is its span's first row plus its position.
  NG_PORTABLE int64_t row_of(int64_t sequence, int64_t head, int64_t row) const {
    return ((queries.packed ? 0 : sequence * query_heads) + head) * queries.rows + row;
  }
  NG_PORTABLE int64_t diagonal(int64_t sequence, Span of_queries, Span of_keys) const {
    const int64_t shift = shifts != nullptr ? clamped(shifts[sequence], -kMostShift, kMostShift) : 0;
    return shift + (bottom_right ? of_keys.length - of_queries.length : 0);
  }

  // For the query whose row_of() is `row`, and the run of keys that holds `position`.
  NG_PORTABLE RandomBits draws(int64_t row, int64_t position) const {
    return philox(random_state, row * ceil_div(keys.rows, kKeysPerDraw) + position / kKeysPerDraw);
  }
  NG_PORTABLE bool keeps(uint32_t draw) const { return draw >= rate.threshold; }
};

}  // namespace ng

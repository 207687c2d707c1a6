#pragma once

#include "ops/attention/attention_params.h"
#include "ops/search_params.h"

namespace ng {

inline constexpr int kSpanThreads = 256;

// One side's extents, and where its spans go. All arrays are contiguous.
struct SpanSource {
  const int32_t* lengths;
  const int32_t* cumulative;
  const uint8_t* padding;
  const int32_t* starts;
  int64_t rows;
  int64_t most;    // The length to which sequences are cut.
  int64_t blocks;  // On the GPU: one for each padding mask, or else for each kSpanThreads sequences.
  Span* spans;     // Null if this side needs none.

  // `reach` is the highest of the starts up to this sequence's own. Beginning there keeps packed spans apart.
  NG_PORTABLE Span from_lengths(int64_t sequence, int64_t reach) const {
    const int64_t first = starts != nullptr ? clamped(reach, 0, rows) : 0;
    const int64_t end = starts != nullptr ? clamped(starts[sequence + 1], first, rows) : rows;
    const int64_t length =
        lengths != nullptr ? lengths[sequence] : int64_t{cumulative[sequence + 1]} - cumulative[sequence];
    return {static_cast<int32_t>(first),
            static_cast<int32_t>(clamped(length, 0, clamped(end - first, 0, most)))};
  }
};

struct FindSpansParams {
  int64_t sequences;
  SpanSource queries;
  SpanSource keys;
};

// The rows from the first real one up to `end`, which is 0 if there is none.
NG_PORTABLE Span span_between(int32_t first, int32_t end) {
  return end > 0 ? Span{first, end - first} : Span{0, 0};
}

// Whether a row of a tensor lies in some sequence's span.
NG_PORTABLE bool is_in_span(const Side& side, int64_t sequences, int64_t batch, int64_t row) {
  int64_t sequence = batch;
  if (side.packed) {
    if (sequences == 0) return false;
    // The last sequence that does not start after the row.
    sequence =
        partition_index(sequence + 1, sequences, [&](int64_t i) { return side.spans[i].first <= row; }) - 1;
  }
  const Span span = side.span(sequence);
  return row >= span.first && row < span.first + span.length;
}

// A tensor to be cleared outside its spans. Sizes and strides are in bytes.
struct Cleared {
  Side side;
  uint8_t* data;
  int64_t rows;  // Of the whole batch. 0 if there is no tensor.
  int64_t heads;
  int64_t head_bytes;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t head_stride;

  NG_PORTABLE bool is_outside(int64_t sequences, int64_t row) const {
    return !is_in_span(side, sequences, row / side.rows, row % side.rows);
  }
  NG_PORTABLE uint8_t* address(int64_t row) const {
    return data + row / side.rows * batch_stride + row % side.rows * row_stride;
  }
};

inline constexpr int kMostCleared = 3;
inline constexpr int kClearedRowsPerBlock = 32;

struct ClearParams {
  int64_t sequences;
  Cleared tensors[kMostCleared];
};

}  // namespace ng

#pragma once

#include "ops/attention/spans_params.h"

namespace ng {

inline constexpr int kRaggedThreads = 128;
inline constexpr int kRaggedTensors = 9;

// One sequence's queries and keys.
struct SpanPair {
  Span queries;
  Span keys;
};

// Without the queries that see no key, and the keys that no query sees. The diagonal stays where it is. A
// bound of the window that is absent must exceed every length.
NG_PORTABLE SpanPair within_window(SpanPair spans, int64_t left, int64_t right, bool bottom_right) {
  const auto cut = [&](Span span, Span other, int64_t beyond) {
    const auto length =
        static_cast<int32_t>(other.length == 0 ? 0 : clamped(other.length + beyond, 0, span.length));
    return Span{span.first + (bottom_right ? span.length - length : 0), length};
  };
  return {cut(spans.queries, spans.keys, bottom_right ? right : left),
          cut(spans.keys, spans.queries, bottom_right ? left : right)};
}

// Where one tensor's sequences start, in elements.
struct RaggedOffsets {
  int64_t* offsets;  // [capacity + 1]. Null if the pass lacks the tensor.
  int64_t batch_stride;
  int64_t row_stride;
  int64_t end;  // The offset of the sequences that only fill the graph.
  bool of_keys;
};

// What a side's spans become.
struct RaggedSide {
  int32_t* lengths;  // [capacity], for cuDNN.
  Span* left_over;   // Null, or the spans for the tiled kernels.
  Span* written;     // Null, or the rows that either back end writes.
};

struct RaggedParams {
  int64_t capacity;  // The graph's sequences.
  RaggedSide queries;
  RaggedSide keys;
  RaggedOffsets tensors[kRaggedTensors];
  float* statistics;  // cuDNN's copy of log_sum_exp, which is [batch, length, heads].
};

}  // namespace ng

// What a ragged cuDNN graph needs beside the tensors: each sequence's lengths and offsets, and log_sum_exp
// with the heads innermost.
//
// Algorithm: a block takes a sequence. One with a hole in its padding mask gets a length of 0 there, and goes
//   to the tiled kernels. Of the others, cuDNN gets only queries that see a key and keys that are seen.
// Traffic: the padding masks, and log_sum_exp.
// Limits: the spans lie inside the tensors.
#include "core/math.h"
#include "ops/attention/cudnn_ragged_params.h"

namespace ng {

// Whether this thread's share of a span has a hole.
__device__ inline bool finds_hole(const Side& side, int64_t sequence, Span span) {
  bool found = false;
  if (side.padding == nullptr) return found;
  for (int32_t i = threadIdx.x; i < span.length; i += kRaggedThreads) {
    found |= side.is_hole(sequence, span.first + i);
  }
  return found;
}

__global__ void __launch_bounds__(kRaggedThreads)
    lay_out_ragged(const __grid_constant__ AttentionParams p, const __grid_constant__ RaggedParams r) {
  const int64_t sequence = blockIdx.x;
  const bool is_real = sequence < p.sequences;
  const SpanPair given = is_real ? SpanPair{p.queries.span(sequence), p.keys.span(sequence)} : SpanPair{};

  // cuDNN indexes a bias by position, which is the row only if no padding comes before.
  const auto is_misfit = [&](const Side& side, Span span) {
    return (p.bias.data != nullptr && span.first != 0) || finds_hole(side, sequence, span);
  };
  const bool is_left_over =
      __syncthreads_or(is_misfit(p.queries, given.queries) || is_misfit(p.keys, given.keys)) != 0;
  const SpanPair none{{given.queries.first, 0}, {given.keys.first, 0}};
  const SpanPair taken = is_left_over ? none : within_window(given, p.left, p.right, p.bottom_right);

  if (threadIdx.x < kRaggedTensors) {
    const RaggedOffsets& tensor = r.tensors[threadIdx.x];
    const int64_t first = tensor.of_keys ? taken.keys.first : taken.queries.first;
    if (tensor.offsets != nullptr) {
      tensor.offsets[sequence] =
          is_real ? sequence * tensor.batch_stride + first * tensor.row_stride : tensor.end;
    }
  }
  if (threadIdx.x != 0 || sequence == r.capacity) return;
  const auto publish = [&](const RaggedSide& side, Span of_cudnn, Span whole) {
    side.lengths[sequence] = of_cudnn.length;
    if (!is_real) return;
    if (side.left_over != nullptr) side.left_over[sequence] = {whole.first, is_left_over ? whole.length : 0};
    if (side.written != nullptr) side.written[sequence] = is_left_over ? whole : of_cudnn;
  };
  publish(r.queries, taken.queries, given.queries);
  publish(r.keys, taken.keys, given.keys);
}

// To cuDNN's copy before backward, or from it after forward. A value that is not finite belongs to a query
// that sees no key, or that cuDNN did not get. It becomes one under which every probability is 0.
template <bool kBackward>
__global__ void __launch_bounds__(kRaggedThreads)
    move_statistics(const __grid_constant__ AttentionParams p, const __grid_constant__ RaggedParams r) {
  constexpr float kAboveEveryScore = 1e30F;
  const int64_t index = int64_t{blockIdx.x} * kRaggedThreads + threadIdx.x;
  const int64_t token = index / p.query_heads;
  if (token >= (p.queries.packed ? 1 : p.sequences) * p.queries.rows) return;
  const int64_t batch = token / p.queries.rows;
  const int64_t row = token % p.queries.rows;
  float& ours = p.log_sum_exp[p.row_of(batch, index % p.query_heads, row)];
  if constexpr (kBackward) {
    r.statistics[index] = fabsf(ours) <= kFloatMax ? ours : kAboveEveryScore;
  } else {
    ours = is_in_span(p.queries, p.sequences, batch, row) ? r.statistics[index] : kAboveEveryScore;
  }
}

}  // namespace ng

// Scaled dot-product attention, in memory that is linear in the length.
//
// Tensors are [batch, length, heads, head size], of one wide dtype; strides express other layouts and packed
// QKV. Query head i reads key and value head i / (query heads / key heads). The value's head size may differ
// from the key's.
//
// Positions count from a sequence's first real row, and its length runs to its last. Padding, and a query
// that sees no key, give zeros and zero gradients. What padding holds, NaN included, reaches no result.
#ifndef NARROWGAUGE_ATTENTION_H_
#define NARROWGAUGE_ATTENTION_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// Query i has a diagonal key, i + d. By default d is 0. With `bottom_right` it is the length of the
// sequence's keys less that of its queries.
typedef int32_t ng_mask;
enum {
  NG_MASK_NONE = 0,
  NG_MASK_CAUSAL = 1,  // A query sees the keys up to its diagonal one.
  NG_MASK_WINDOW = 2   // It sees that one, `window_left` keys before it and `window_right` after it.
};

typedef int32_t ng_backend;
enum {
  NG_BACKEND_FASTEST = 0,
  NG_BACKEND_CUDNN = 1,  // Where it cannot serve, the call gives NG_UNSUPPORTED and the reason.
  NG_BACKEND_TILED = 2   // The library's own kernels, which serve everything.
};

// Which rows of the queries, or of the keys, are real. Pass one of the first three tensors. The host never
// reads them, and values that would lead outside a tensor are clamped.
typedef struct ng_extents {
  size_t struct_size;
  const DLTensor* lengths;     // int32 [sequences].
  const DLTensor* cumulative;  // int32 [sequences + 1]: the running sum of the lengths.
  const DLTensor* padding;     // bool or uint8 [batch, length], set where a row is not real.
  // int32 [sequences + 1], for sequences that are packed into a batch of one: the row at which each starts,
  // and then the end. It may be `cumulative`.
  const DLTensor* starts;
  int64_t longest;  // The longest sequence, if it is known. It shapes the launch, and changes no result.
} ng_extents;

typedef struct ng_attention_options {
  size_t struct_size;
  ng_mask mask;
  int32_t deterministic;  // Flag: gradients repeat bit for bit.
  double scale;           // Zero means 1 / sqrt(the query's head size).
  double dropout;         // The probability of dropping an attention weight.
  // Contiguous int64 {seed, offset} on the device of the query, needed for dropout. It is only read.
  const DLTensor* random_state;
  int64_t window_left;  // For NG_MASK_WINDOW. -1 is no bound.
  int64_t window_right;
  const ng_extents* query_extents;
  const ng_extents* key_extents;
  // int32 [sequences, pages of each]. Key and value are then [pages, page size, heads, head size]. Forward
  // only.
  const DLTensor* page_table;
  // These two are [sequences or 1, heads or 1, queries or 1, keys or 1]. They are indexed by row, or by
  // position if sequences are packed or paged. Such a sequence is cut to the length that they have.
  const DLTensor* hidden;        // bool or uint8, set where a query does not see a key.
  const DLTensor* bias;          // Any wide dtype. It may hold -inf.
  const DLTensor* alibi_slopes;  // float32 [heads] or [sequences, heads]. Without it they are the paper's.
  const DLTensor* sink_logits;   // Any wide dtype, [heads]. Without it they are 0.
  int32_t bottom_right;          // Flag: see ng_mask.
  int32_t bias_before_scale;     // Flag: the bias is multiplied by the scale.
  int32_t alibi;                 // Flag: a score loses slope * (its key's distance from the diagonal one).
  int32_t has_sink;              // Flag: softmax's denominator gains exp(sink_logits[head]).
  int32_t wants_max_logit;       // Flag: forward writes `max_logit`. It has a part in the choice of back end.
  ng_backend backend;
  int64_t splits;  // Into how many parts decoding on a GPU splits the keys. Zero lets it choose.
  // int32 [sequences], added to each one's diagonal, and clamped to 2^30 in magnitude. With it, a window can
  // lie anywhere, as when queries and keys are different parts of a longer sequence.
  const DLTensor* diagonal_shifts;
} ng_attention_options;

// out = dropout(softmax(scale * query * key^T + bias + ALiBi, over the keys that a query sees)) * value
//
// `out` is [batch, query length, query heads, value head size]. `log_sum_exp`, which backward needs, is
// contiguous float32 [batch, query heads, query length]; it is unspecified for padding and for queries that
// see no key. `max_logit` is wide, [query heads]: the largest score that a query sees, or -inf. Those two and
// `options` are optional.
ng_status ng_attention(const DLTensor* query, const DLTensor* key, const DLTensor* value,
                       const ng_attention_options* options, const DLTensor* out, const DLTensor* log_sum_exp,
                       const DLTensor* max_logit, ng_stream stream);

// Takes the options and the results of forward, and writes gradients that are like their inputs. The last two
// are optional.
ng_status ng_attention_backward(const DLTensor* grad_out, const DLTensor* query, const DLTensor* key,
                                const DLTensor* value, const DLTensor* out, const DLTensor* log_sum_exp,
                                const ng_attention_options* options, const DLTensor* grad_query,
                                const DLTensor* grad_key, const DLTensor* grad_value,
                                const DLTensor* grad_bias, const DLTensor* grad_sink_logits,
                                ng_stream stream);

// `out` and `log_sum_exp` are the results of attention to some keys, and become those of attention to a
// further part's keys too. For no keys they are zeros and -inf, or with sinks their logits. `out` may have
// any wide dtype. `skipped` is optional, bool or uint8 [batch, query length]. Set it where the part's
// log_sum_exp is unspecified: those queries are left as they are, like any for which it is -inf.
//
// Given the merged results, ng_attention_backward writes the share of the gradients that one part's keys
// have.
ng_status ng_merge_attention(const DLTensor* part_out, const DLTensor* part_log_sum_exp,
                             const DLTensor* skipped, const DLTensor* out, const DLTensor* log_sum_exp,
                             ng_stream stream);

// Names the back end that a training step's forward, or with the flag its backward, would take, and says why
// if it is not the fastest: "pipelined CUDA kernel", "cuDNN", or "tiled CUDA kernel (cuDNN has no float32
// attention)". No tensor is read. The text is valid until this thread's next call of this entry.
ng_status ng_attention_backend(const DLTensor* query, const DLTensor* key, const DLTensor* value,
                               const ng_attention_options* options, int32_t backward, const char** text);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_ATTENTION_H_

// Scaled dot-product attention, in memory that is linear in the length.
//
// Tensors are [batch, length, heads, head size], of one wide dtype; strides express other layouts and packed
// QKV. Query head i reads key and value head i / (query heads / key heads). The value's head size may differ
// from the key's.
#ifndef NARROWGAUGE_ATTENTION_H_
#define NARROWGAUGE_ATTENTION_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ng_mask;
enum {
  NG_MASK_NONE = 0,
  NG_MASK_CAUSAL = 1  // Query i sees keys 0 to i, whatever the two lengths.
};

typedef struct ng_attention_options {
  size_t struct_size;
  ng_mask mask;
  int32_t deterministic;  // Flag: gradients repeat bit for bit.
  double scale;           // Zero means 1 / sqrt(the query's head size).
  double dropout;         // The probability of dropping an attention weight.
  // Contiguous int64 {seed, offset} on the device of the query, needed for dropout. It is only read.
  const DLTensor* random_state;
} ng_attention_options;

// out = dropout(softmax(scale * query * key^T, over the keys that the mask shows)) * value
//
// `out` is [batch, query length, query heads, value head size]. `log_sum_exp`, which backward needs, is
// contiguous float32 [batch, query heads, query length]. It and `options` are optional.
ng_status ng_attention(const DLTensor* query, const DLTensor* key, const DLTensor* value,
                       const ng_attention_options* options, const DLTensor* out, const DLTensor* log_sum_exp,
                       ng_stream stream);

// Takes the options and the results of forward, and writes three gradients that are like their inputs.
ng_status ng_attention_backward(const DLTensor* grad_out, const DLTensor* query, const DLTensor* key,
                                const DLTensor* value, const DLTensor* out, const DLTensor* log_sum_exp,
                                const ng_attention_options* options, const DLTensor* grad_query,
                                const DLTensor* grad_key, const DLTensor* grad_value, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_ATTENTION_H_

// The cache of keys and values that decoding attends to.
#ifndef NARROWGAUGE_KV_CACHE_H_
#define NARROWGAUGE_KV_CACHE_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef struct ng_kv_cache_options {
  size_t struct_size;
  // Optional, int32 [sequences or more, pages of each]. The caches are then [pages, page size, heads, head
  // size], and token t of sequence s lies in page page_table[s, t / page size].
  const DLTensor* page_table;
  // Optional, int32 [sequences + 1]. Sequences are then packed into a batch of one, and each starts at this
  // row. Without padding between them, it is cu_new_seqlens.
  const DLTensor* starts;
} ng_kv_cache_options;

// Copies each sequence's new tokens to the end of that sequence in the caches, and changes nothing else.
//
// key and value are wide or FP8 [sequences, length, heads, head size]; for sequence-first tensors, swap the
// first two sizes and strides. The caches have their dtype and are [sequences or more, capacity, heads, head
// size]. The values' head size may differ from the keys'. cu_new_seqlens and cu_seqlens are int32
// [sequences + 1]: the running sums of the new tokens, and of the sequences' lengths with them. Rows after a
// sequence's new tokens are padding. `options` is optional.
//
// A token that has no place in the cache is an error on the CPU. A GPU, which is not waited for, leaves that
// token out.
ng_status ng_kv_cache_append(const DLTensor* key, const DLTensor* value, const DLTensor* cu_new_seqlens,
                             const DLTensor* cu_seqlens, const ng_kv_cache_options* options,
                             const DLTensor* key_cache, const DLTensor* value_cache, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_KV_CACHE_H_

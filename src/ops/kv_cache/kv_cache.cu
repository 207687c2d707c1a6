// Writes to a cache of keys and values.
//
// Algorithm: a block takes one token, or a part of one, and a thread one word of it. An append loads its word
//   while it looks up the token's place, since a decoding step is all latency.
// Traffic: each word is read once and written once. An append reads its padding too.
// Limits: fewer than 2^31 blocks. Whatever the lengths and tables hold, no access leaves the tensors.
#include "ops/kv_cache/kv_cache_params.h"

namespace ng {

__device__ __forceinline__ int own_word(const TokenWords& words) {
  return words.blocks.remainder(blockIdx.x) * blockDim.x + threadIdx.x;
}

template <class Word>
__global__ void __launch_bounds__(kMostCacheThreads)
    append_to_cache(const __grid_constant__ CacheAppendParams p) {
  const int word = own_word(p.words);
  if (word >= p.words.count) return;
  const CachePlace from = p.source(p.words.blocks.quotient(blockIdx.x));
  const Word value = p.words.at<Word>(p.tokens, from, word);
  const CachePlace to = p.destination(from);
  if (to.row >= 0) p.words.at<Word>(p.cache, to, word) = value;
}

template <class Word>
__global__ void __launch_bounds__(kMostCacheThreads)
    move_cache_rows(const __grid_constant__ CacheMoveParams p) {
  const int word = own_word(p.words);
  if (word < p.words.count) p.move<Word>(p.words.blocks.quotient(blockIdx.x), word);
}

}  // namespace ng

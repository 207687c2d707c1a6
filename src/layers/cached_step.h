// Attention in one step of decoding. The new keys and values join a cache, and queries attend to all of it.
#pragma once

#include "layers/pass.h"
#include "ops/attention/attention.h"
#include "ops/kv_cache/kv_cache.h"

namespace ng::layers {

struct CachedStep {
  ops::KvCache cache;
  // INT32 [4 or more, more than `most_sequences`]. Its rows hold the running sums of the sequences' new
  // tokens and of their lengths with those, and then for each sequence its new tokens and its length.
  // Sequences that the step does not have are empty.
  Tensor lengths;
  int64_t most_sequences = 0;
  int64_t longest = 0;  // For packed sequences, a hint at the most new tokens that one has.
  bool appends = true;  // Otherwise the cache holds the new tokens already.

  explicit operator bool() const { return static_cast<bool>(lengths); }

  // Takes a problem whose keys and values are the new ones, and turns it to the cache.
  void redirect(Pass& pass, bool packed, ops::Attention& problem) const;
  // Earlier steps are gone, so a gradient would lack their share.
  void refuse_gradients(const Pass& pass) const;
};

}  // namespace ng::layers

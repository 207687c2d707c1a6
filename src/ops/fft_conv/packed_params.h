#pragma once

#include "core/formats.h"
#include "ops/conv/offsets_params.h"
#include "ops/fft_conv/product_params.h"

namespace ng {

inline constexpr int kBucketThreads = 1024;
inline constexpr int kMostBuckets = 48;  // One for each size of window.

// The sequences of shortest to longest tokens, each cut into segments of `hop`.
struct Bucket {
  int64_t shortest;
  int64_t longest;
  int64_t hop;
  Segment* segments;

  NG_PORTABLE int segments_in(int64_t length) const {
    if (length < shortest || length > longest) return 0;
    return length <= hop ? 1 : static_cast<int>(ceil_div(length, hop));
  }

  // Lists a sequence's segments from `position` on.
  NG_PORTABLE void list(int position, int count, int64_t begin, int64_t length) const {
    for (int i = 0; i < count; ++i) segments[position + i] = {begin, length, i * hop};
  }
};

struct BucketParams {
  Offsets offsets;
  int* counts;   // Of each bucket's segments.
  int* refused;  // Whether the offsets are invalid, which leaves every bucket empty.
  int bucket_count;
  Bucket buckets[kMostBuckets];
};

}  // namespace ng

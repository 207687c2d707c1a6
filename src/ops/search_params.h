// Binary search, for kernels and their CPU twins.
#pragma once

#include "core/portable.h"

namespace ng {

// The first index from `first` up to `last` of which `is_before` is false, or else `last`. It asks of no
// other index and returns none outside them, even if the offsets that it compares are out of order.
template <class Index, class Predicate>
NG_PORTABLE Index partition_index(Index first, Index last, Predicate is_before) {
  while (first < last) {
    const Index middle = first + (last - first) / 2;
    if (is_before(middle)) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  return first;
}

}  // namespace ng

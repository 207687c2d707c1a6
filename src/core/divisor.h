#pragma once

#include "core/portable.h"

namespace ng {

// Divides numbers below 2^31 with a multiply and a shift; a GPU's division takes some twenty instructions.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  // `value` is below 2^31. Zero is allowed, for a divisor that will not be used.
  NG_PORTABLE static constexpr Divisor of(int64_t value) {
    int shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {static_cast<int>(value),
            static_cast<uint32_t>(value == 0 ? 0 : ceil_div(int64_t{1} << shift, value)), shift};
  }

  NG_PORTABLE int quotient(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
  NG_PORTABLE int remainder(int n) const { return n - quotient(n) * value; }
};

}  // namespace ng

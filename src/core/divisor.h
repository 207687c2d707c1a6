#pragma once

#include "core/portable.h"

namespace ng {

// Divides numbers below 2^31 with a multiply and a shift; a GPU's division takes some twenty instructions.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  int shift;

  // `value` is below 2^31. Zero counts as one, since an empty tensor's indices are never divided.
  NG_PORTABLE static constexpr Divisor of(int64_t value) {
    value = value < 1 ? 1 : value;
    int shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value)), shift};
  }
  NG_PORTABLE uint32_t quotient(uint32_t n) const {
    return static_cast<uint32_t>(uint64_t{n} * multiplier >> shift);
  }
  NG_PORTABLE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

}  // namespace ng

// Storage types of the narrow floating-point formats, and their conversions in software.
//
// Conversions round to nearest even and give the bits of the hardware's `cvt.rn`: FP8 saturates, the 16-bit
// formats overflow to infinity, and NaN becomes the positive all-ones code. They have no branches, so that
// loops over them vectorise.
#pragma once

#include "core/portable.h"
#include "core/traits.h"

namespace ng {

inline constexpr float kFloatMax = 0x1.fffffep127F;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;

template <class Bits, int kExponentBits, int kMantissaBits, uint32_t kLargestCode, bool kHasInfinity>
struct Minifloat {
  Bits bits;

  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kMagnitudeMask = (1U << kSignBit) - 1;
  static constexpr uint32_t kRebias = (128U - (1U << (kExponentBits - 1))) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);
  // The float whose unit in the last place is this format's smallest subnormal.
  static constexpr uint32_t kSubnormalAnchor = kSmallestNormal + (uint32_t{kDropped} << 23);

  NG_PORTABLE static Minifloat encode(float value) {
    constexpr uint32_t kLimit = (kLargestCode << kDropped) + kRebias;
    const uint32_t magnitude = bits_of(value) & 0x7FFFFFFFU;
    const uint32_t clamped = magnitude < kLimit ? magnitude : kLimit;
    const uint32_t half_ulp = (1U << (kDropped - 1)) - 1 + ((clamped >> kDropped) & 1);
    const uint32_t normal = (clamped - kRebias + half_ulp) >> kDropped;
    const uint32_t subnormal = bits_of(float_of(clamped) + float_of(kSubnormalAnchor)) - kSubnormalAnchor;
    const uint32_t sign = bits_of(value) >> 31 << kSignBit;
    const uint32_t code = (kRebias != 0 && clamped < kSmallestNormal ? subnormal : normal) | sign;
    return {static_cast<Bits>(magnitude > kInfinityBits ? kMagnitudeMask : code)};
  }

  NG_PORTABLE float decode() const {
    constexpr uint32_t kFirstSpecial =
        kHasInfinity ? kMagnitudeMask >> kMantissaBits << kMantissaBits : kMagnitudeMask;
    const uint32_t code = bits;
    if constexpr (kRebias == 0) return float_of(code << kDropped);
    const uint32_t magnitude = code & kMagnitudeMask;
    const uint32_t special = magnitude >= kFirstSpecial ? kInfinityBits : 0;
    const uint32_t normal = ((magnitude << kDropped) + kRebias) | special;
    const uint32_t subnormal = bits_of(float_of(kSubnormalAnchor + magnitude) - float_of(kSubnormalAnchor));
    return float_of((magnitude >> kMantissaBits == 0 ? subnormal : normal) | (code >> kSignBit << 31));
  }
};

struct f16 : Minifloat<uint16_t, 5, 10, 0x7C00, true> {};
struct bf16 : Minifloat<uint16_t, 8, 7, 0x7F80, true> {};
struct e4m3 : Minifloat<uint8_t, 4, 3, 0x7E, false> {};
struct e5m2 : Minifloat<uint8_t, 5, 2, 0x7B, true> {};

template <class T>
NG_PORTABLE float to_float(T value) {
  if constexpr (kSame<T, float>) {
    return value;
  } else {
    return value.decode();
  }
}

template <class T>
NG_PORTABLE T from_float(float value) {
  if constexpr (kSame<T, float>) {
    return value;
  } else {
    return {T::encode(value)};
  }
}

template <class T>
NG_PORTABLE Real<T> to_real(T value) {
  if constexpr (kSame<T, double>) {
    return value;
  } else {
    return to_float(value);
  }
}

template <class T>
NG_PORTABLE T from_real(Real<T> value) {
  if constexpr (kSame<T, double>) {
    return value;
  } else {
    return from_float<T>(value);
  }
}

NG_PORTABLE constexpr float largest_finite(DType fp8) { return fp8 == DType::kE4M3 ? 448.0F : 57344.0F; }

}  // namespace ng

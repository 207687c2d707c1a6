// Complex numbers, and roots of unity that the compiler works out in FP64 and rounds once.
#pragma once

#include "core/formats.h"

namespace ng {

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re;
  R im;

  __device__ constexpr Complex conjugate() const { return {re, -im}; }
  __device__ constexpr Complex times_i() const { return {-im, re}; }
  __device__ Complex operator*(Complex w) const {
    return {fma(re, w.re, -(im * w.im)), fma(re, w.im, im * w.re)};
  }
  // this + a * b.
  __device__ Complex plus(Complex a, Complex b) const {
    return {fma(a.re, b.re, fma(-a.im, b.im, re)), fma(a.re, b.im, fma(a.im, b.re, im))};
  }
};

// Of up to 16 bits. With no loop, it folds as soon as the loops around it are unrolled.
__device__ constexpr int reverse_bits(int value, int bits) {
  value = (value & 0x5555) << 1 | (value >> 1 & 0x5555);
  value = (value & 0x3333) << 2 | (value >> 2 & 0x3333);
  value = (value & 0x0F0F) << 4 | (value >> 4 & 0x0F0F);
  return ((value & 0xFF) << 8 | value >> 8) >> (16 - bits);
}

// exp(2 pi i k / 2^log), for k >= 0: Taylor's series about the nearest quarter turn.
template <class R>
__device__ constexpr Complex<R> unit_root(int k, int log) {
  const int quarter = (8 * k + (1 << log)) >> (log + 1);
  const double x = 1.5707963267948966 * (4 * k - (quarter << log)) / (1 << log);
  double c = 1;
  double s = 1;
  for (int n = sizeof(R) == 4 ? 10 : 18; n > 0; n -= 2) {
    c = 1 - c * x * x / (n * (n - 1));
    s = 1 - s * x * x / (n * (n + 1));
  }
  const R sign = quarter & 2 ? -1 : 1;
  const Complex<R> root{sign * static_cast<R>(c), sign * static_cast<R>(s * x)};
  return quarter & 1 ? root.times_i() : root;
}

// Entry t is exp(2 pi i k / 2^kLog), where k is t, or for kTwisted 1 + 4 * (t with its bits reversed).
template <class R, int kBits, int kLog, bool kTwisted>
struct RootTable {
  Complex<R> entries[1 << kBits];

  __device__ constexpr RootTable() : entries{} {
    for (int t = 0; t < 1 << kBits; ++t)
      entries[t] = unit_root<R>(kTwisted ? 1 + 4 * reverse_bits(t, kBits) : t, kLog);
  }
};

template <class R, int kBits, int kLog, bool kTwisted>
__device__ constexpr RootTable<R, kBits, kLog, kTwisted> kRoots;

// The load is volatile so that it stays in its loop. Hoisted, the roots and their multiples would fill the
// registers.
template <class R, int kBits, int kLog, bool kTwisted>
__device__ Complex<R> load_root(int t) {
  const size_t address = __cvta_generic_to_global(kRoots<R, kBits, kLog, kTwisted>.entries + t);
  Complex<R> root;
  if constexpr (kSame<R, float>) {
    asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(root.re), "=f"(root.im) : "l"(address));
  } else {
    asm volatile("ld.global.nc.v2.f64 {%0, %1}, [%2];" : "=d"(root.re), "=d"(root.im) : "l"(address));
  }
  return root;
}

// The roots that become immediates: exp(2 pi i k / 2^log), for constants k >= 0 and log <= 7.
template <class R>
__device__ Complex<R> constant_root(int k, int log) {
  return kRoots<R, 7, 7, false>.entries[(k << (7 - log)) % 128];
}

// z * constant_root(k, log), for less than half a turn. A quarter turn is free, and shares the product.
template <class R>
__device__ Complex<R> rotate(Complex<R> z, int k, int log) {
  const int steps = k << (7 - log);
  if (steps % 32 != 0) z = z * constant_root<R>(steps % 32, 7);
  return steps >= 32 ? z.times_i() : z;
}

}  // namespace ng

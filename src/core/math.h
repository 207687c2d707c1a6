// Elementary functions within a few FP32 units in the last place: special-function instructions on the GPU,
// and branch-free polynomials, which vectorise, on the CPU.
#pragma once

#include "core/formats.h"

namespace ng {

inline constexpr float kLog2E = 1.44269504F;

// The nearest integer, for |x| < 2^22.
NG_PORTABLE float nearest_integer(float x) { return (x + 0x1.8p23F) - 0x1.8p23F; }

#ifdef __CUDACC_RTC__

NG_PORTABLE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

NG_PORTABLE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

NG_PORTABLE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

#else

// Results below 2^-125 are flushed to zero, and those above 2^127 to infinity.
NG_PORTABLE float fast_exp(float x) {
  const float n = nearest_integer(x * kLog2E);
  const float r = (x - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts keeps this exact.
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const float power = float_of((bits_of(n + 0x1.8p23F) + 127) << 23);
  const float finite = n < -125.0F ? 0.0F : series * power;
  return n > 127.0F ? float_of(kInfinityBits) : finite;
}

NG_PORTABLE float fast_reciprocal(float x) { return 1.0F / x; }

#endif

NG_PORTABLE float sigmoid(float x) { return fast_reciprocal(1.0F + fast_exp(-x)); }

}  // namespace ng

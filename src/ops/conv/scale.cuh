// Keeps FP32 values in the range of FP16 while they are stored in it. Factors are powers of two, so they
// round nothing. Other types have FP32's range or more, and their factor is the constant 1.
#pragma once

#include "ops/conv/conv_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <class T>
class Scale {
 public:
  static constexpr bool kNeeded = kSame<T, f16>;
  // Scaled values are smaller than this.
  static constexpr Real<T> kLimit = kNeeded ? kFloat16Room : 1;

  Scale() = default;

  // Takes `size` to between kLimit / 2 and kLimit, or `spare` powers of two lower. No factor suits a size
  // that is not finite: then all that is scaled stops being finite, and does not pass for zero.
  __device__ explicit Scale(float size, int spare = 0) {
    const int exponent = static_cast<int>(bits_of(size) >> 23 & 0xFF);
    const int of_factor = static_cast<int>(bits_of(kFloat16Room) >> 23) + 126 - spare - exponent;
    factor_ = float_of(exponent == 0xFF ? kInfinityBits : min(of_factor, 253) << 23);
  }

  __device__ Real<T> factor() const { return kNeeded ? factor_ : 1; }
  // What a scaled 1 stands for.
  __device__ Real<T> unit() const { return kNeeded ? float_of((254U << 23) - bits_of(factor_)) : 1; }

  // Calls fill(scaled), in which the warp's lanes store scaled(run) for some runs of values. One tile's
  // factor nearly always suits the next, so fill is called a second time only if it did not.
  template <class Fill>
  __device__ void fit(Fill fill) {
    if constexpr (kNeeded) {
#pragma unroll 1
      while (true) {
        float peak = 0;
        fill([&](auto run) {
#pragma unroll
          for (float& value : run.values) {
            peak = fmaxf(peak, fabsf(value));
            value *= factor_;
          }
          return run;
        });
        peak = float_of(__reduce_max_sync(kWholeWarp, bits_of(peak)));
        const Scale better(peak, kLeeway / 2);
        const bool suits =
            peak * factor_ < kLimit && (peak * factor_ >= kLimit / (1 << kLeeway) || peak == 0);
        if (suits || better.factor_ == factor_) return;
        *this = better;
      }
    } else {
      fill([](const auto& run) { return run; });
    }
  }

 private:
  static constexpr int kLeeway = 8;  // The powers of two under kLimit that a peak may lie in.

  float factor_ = 256;  // This suits peaks from 1/2 to 128.
};

}  // namespace ng

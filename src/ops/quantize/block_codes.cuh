// From 16 values in registers to their codes and their block's scale.
#pragma once

#include "ops/quantize/block_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

using Strip = Floats<kStrip>;

struct MaxOrNan {
  __device__ float operator()(float a, float b) const {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
  }
};

// One-byte scales record a NaN in their block, and FP32 ones leave that to its code.
template <Blocks kBlocks>
struct LargerFor {
  __device__ float operator()(float a, float b) const {
    return scale_dtype(kBlocks) == DType::kFloat32 ? Max{}(a, b) : MaxOrNan{}(a, b);
  }
};

template <class Larger>
__device__ float strip_amax(const Strip& x) {
  float amax[2] = {0.0F, fabsf(x[0])};
#pragma unroll
  for (int i = 1; i < kStrip; ++i) amax[i % 2] = Larger{}(amax[i % 2], fabsf(x[i]));
  return Larger{}(amax[0], amax[1]);
}

__device__ inline Strip scaled(Strip x, float multiplier) {
#pragma unroll
  for (int i = 0; i < kStrip; ++i) x[i] = __fmul_rn(x[i], multiplier);
  return x;
}

template <class Codes, class Scale>
struct EncodedStrip {
  Codes codes;
  Scale scale;
};

// For the FP8 formats. `W` is a BlockWriter.
template <class W>
struct StripEncoder {
  const BlockParams& p;
  const BlockLines& lines;

  __device__ auto operator()(const Strip& x, float amax, uint64_t) const {
    const auto scale = block_scale(amax);
    return EncodedStrip<Packed<typename W::Fp8, kStrip>, decltype(scale.stored)>{
        pack<typename W::Fp8>(scaled(x, scale.multiplier)), scale.stored};
  }

  __device__ auto block_scale(float amax) const {
    constexpr DType kFormat = kSame<typename W::Fp8, e4m3> ? DType::kE4M3 : DType::kE5M2;
    if constexpr (W::kBlocks == Blocks::kMx) {
      return mx_scale(amax, kFormat);
    } else {
      return fp8_block_scale(p, amax, kFormat);
    }
  }
};

using Fp4Codes = Packed<uint8_t, kStrip / 2>;

__device__ inline Fp4Codes round_to_nearest(const Strip& x) {
  Fp4Codes codes{};
#pragma unroll
  for (int i = 0; i < kStrip; ++i) codes.words[i / 8] += e2m1_nearest(x[i]) << i % 8 * 4;
  return codes;
}

// Works on pairs of FP16, and then on the four upper bytes of the even and of the odd elements.
__device__ inline Fp4Codes round_stochastically(const Strip& x_as_half, const RandomBits& noise) {
  const Packed<f16, kStrip> pairs = pack<f16>(x_as_half);
  uint32_t magnitudes[kStrip / 2];
#pragma unroll
  for (int i = 0; i < kStrip / 2; ++i) {
    asm("{ .reg .b32 size; abs.f16x2 size, %1; min.f16x2 %0, size, %2; }"
        : "=r"(magnitudes[i])
        : "r"(pairs.words[i]), "r"(kE2m1MaxAsHalf * 0x10001U));
    magnitudes[i] = (magnitudes[i] + pair_noise(noise, i)) | (pairs.words[i] & 0x80008000U);
  }
  Fp4Codes codes;
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    const uint32_t* four = magnitudes + 4 * word;
    const uint32_t low = __byte_perm(four[0], four[1], 0x7351);
    const uint32_t high = __byte_perm(four[2], four[3], 0x7351);
    const uint32_t even = __byte_perm(low, high, 0x5410);
    const uint32_t odd = __byte_perm(low, high, 0x7632);
    codes.words[word] = (even >> 1 & 0x07070707U) | (even >> 4 & 0x08080808U) | (odd << 3 & 0x70707070U) |
                        (odd & 0x80808080U);
  }
  return codes;
}

template <class W>
  requires(W::kBlocks == Blocks::kNvfp4)
struct StripEncoder<W> {
  const BlockParams& p;
  const BlockLines& lines;
  Nvfp4Scaler scaler{*lines.amax};
  int64_t state[2] = {W::kStochastic ? p.random_state[0] : 0, W::kStochastic ? p.random_state[1] : 0};

  __device__ EncodedStrip<Fp4Codes, uint8_t> operator()(const Strip& x, float amax, uint64_t counter) const {
    const auto scale = pack<e4m3>(Floats<1>{scaler.scale(amax)});
    const float multiplier = scaler.multiplier(unpack(scale)[0]);
    const Fp4Codes codes =
        W::kStochastic
            ? round_stochastically(scaled(x, __fmul_rn(multiplier, kE2m1AsHalf)), philox(state, counter))
            : round_to_nearest(scaled(x, multiplier));
    return {isnan(amax) ? Fp4Codes{} : codes, scale.element.bits};
  }
};

}  // namespace ng

// Block scaling's formats and arithmetic, which the CPU and the GPU share so that they give the same bits.
//
// Either orientation of a matrix is a set of lines: its rows, or its columns. Blocks run along the lines.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "core/philox.h"
#include "ops/quantize/quantize_params.h"

namespace ng {

// How an operand's scales divide it.
enum class Blocks : uint8_t {
  kNone,
  kFp8Runs,     // FP8, with an FP32 scale for 1x128.
  kFp8Squares,  // FP8, with an FP32 scale for 128x128.
  kMx,          // FP8, with an E8M0 byte for 1x32.
  kNvfp4,       // E2M1, two to a byte with the first in the low half, and an E4M3 scale for 1x16.
};

NG_PORTABLE constexpr int block_length(Blocks blocks) {
  if (blocks == Blocks::kNvfp4) return 16;
  return blocks == Blocks::kMx ? 32 : 128;
}
NG_PORTABLE constexpr int block_height(Blocks blocks) { return blocks == Blocks::kFp8Squares ? 128 : 1; }
NG_PORTABLE constexpr int codes_per_byte(Blocks blocks) { return blocks == Blocks::kNvfp4 ? 2 : 1; }
NG_PORTABLE constexpr DType scale_dtype(Blocks blocks) {
  if (blocks == Blocks::kNvfp4) return DType::kE4M3;
  return blocks == Blocks::kMx ? DType::kUInt8 : DType::kFloat32;
}

// A matrix of scales, with any strides.
struct ScalesRef {
  void* data;
  int64_t line_stride;
  int64_t block_stride;

  // That of the block which holds this element.
  template <Blocks kBlocks>
  NG_PORTABLE auto& at(uint64_t line, uint64_t position) const {
    const int64_t index = static_cast<int64_t>(line / block_height(kBlocks)) * line_stride +
                          static_cast<int64_t>(position / block_length(kBlocks)) * block_stride;
    if constexpr (scale_dtype(kBlocks) == DType::kFloat32) {
      return static_cast<float*>(data)[index];
    } else {
      return static_cast<uint8_t*>(data)[index];
    }
  }
};

// Where one orientation goes.
struct BlockLines {
  MatrixRef codes;
  int64_t length;  // Elements in a line.
  // To write in a line: whole strips, each aligned to its size. What lies past `length` is quantized as
  // zeros.
  int64_t bytes;
  ScalesRef scales;
  float* amax;             // NVFP4: that of the whole tensor, which the measuring pass raises.
  uint64_t first_counter;  // Of its rounding noise.
};

struct BlockParams {
  int64_t rows;
  int64_t cols;  // Of one half.
  MatrixRef plain;
  float* column_sums;  // [row tiles, halves * cols]
  BlockLines rowwise;
  BlockLines columnwise;
  DType dtype;  // Values are rounded to this type first.
  DType format;
  bool square;
  bool hadamard;
  bool power_of_two;
  float amax_epsilon;
  float largest_scale;
  const int64_t* random_state;  // Null for rounding to nearest.
};

// The unit of work: a whole NVFP4 block, one Hadamard transform and one call of Philox.
inline constexpr int kStrip = 16;

// What a block's values are multiplied by, and the scale that is stored for them.
template <class Stored>
struct BlockScale {
  float multiplier;
  Stored stored;
};

NG_PORTABLE float e8m0_value(uint32_t code) {
  if (code == 255) return float_of(0x7FFFFFFFU);
  return float_of(code == 0 ? 0x00400000U : code << 23);
}

NG_PORTABLE BlockScale<float> fp8_block_scale(const BlockParams& p, float block_amax, DType format) {
  const float amax = fmaxf(block_amax, p.amax_epsilon);
  const float target = largest_finite(format);
  if (!p.power_of_two) {
    const float scale = fminf(scale_for(amax, target, 1.0F), p.largest_scale);
    return {scale, 1.0F / scale};
  }
  // Bits order as magnitudes do, so their difference has the quotient's exponent, which stops at 127.
  const uint32_t difference = bits_of(target) + bits_of(1.0F) - bits_of(fmaxf(amax, target * 0x1p-127F));
  const uint32_t scale = amax > 0.0F && amax <= kFloatMax ? difference & kInfinityBits : bits_of(1.0F);
  return {float_of(scale), fmaxf(float_of(bits_of(0x1p127F) - scale), 0x1p-127F)};
}

// The least power of two that brings amax, which is NaN if any value is, into the format's range.
NG_PORTABLE BlockScale<uint8_t> mx_scale(float amax, DType format) {
  const uint32_t ratio = bits_of(amax * (1.0F / largest_finite(format))) & 0x7FFFFFFFU;
  uint32_t code = ratio <= bits_of(0x1p-127F) ? 0 : (ratio + 0x007FFFFFU) >> 23;
  float multiplier = float_of((254 - code) << 23);
  if (ratio >= kInfinityBits) {
    code = ratio == kInfinityBits ? 254 : 255;
    multiplier = ratio == kInfinityBits ? 0x1p-127F : 0x1p-128F;
  }
  return {multiplier, static_cast<uint8_t>(code)};
}

// NVFP4's values are code * scale * amax / kNvfp4Range.
inline constexpr float kE2m1Max = 6.0F;
inline constexpr float kNvfp4Range = kE2m1Max * 448.0F;

class Nvfp4Scaler {
 public:
  NG_PORTABLE explicit Nvfp4Scaler(float tensor_amax)
      : encode_(scale_for(tensor_amax, kNvfp4Range, 1.0F)), decode_(1.0F / encode_) {}

  // A block's scale before it is rounded to E4M3. E2M1 has no NaN, so a NaN makes the scale one.
  NG_PORTABLE float scale(float block_amax) const { return block_amax / kE2m1Max * encode_; }

  NG_PORTABLE float multiplier(float rounded_scale) const {
    const float exact = 1.0F / (rounded_scale * decode_);
    return exact < kFloatMax ? exact : kFloatMax;
  }

 private:
  float encode_;
  float decode_;
};

NG_PORTABLE float e2m1_value(uint32_t code) {
  const uint32_t magnitude = code & 7;
  const uint32_t bits = magnitude < 2 ? magnitude * 0x3F000000U : 0x3F000000U + (magnitude << 22);
  return float_of(bits | (code & 8) << 28);
}

// The code of the nearest E2M1 value, ties to even. As a function of the magnitude, the code is the least of
// three lines and 7, and adding 2^23 rounds each of them to an integer.
NG_PORTABLE uint32_t e2m1_nearest(float value) {
  const auto least = [](uint32_t a, uint32_t b) { return a < b ? a : b; };
  const float x = fabsf(value);
  const uint32_t low = least(bits_of(2.0F * x + 0x1p23F), bits_of(x + (0x1p23F + 2.0F)));
  const uint32_t high = least(bits_of(0.5F * x + (0x1p23F + 4.0F)), bits_of(0x1p23F + 7.0F));
  return (least(low, high) & 7) | (bits_of(value) >> 28 & 8);
}

// Stochastic rounding goes through FP16. Times kE2m1AsHalf, a value has its E2M1 magnitude in bits 9 to 11,
// subnormals included, and the way to the next one in the nine below; noise is added to those.
inline constexpr float kE2m1AsHalf = 0x1p-14F;
inline constexpr uint32_t kE2m1MaxAsHalf = 0x0E00;
inline constexpr int kNoiseBits = 9;

NG_PORTABLE uint64_t strips_in_line(const BlockLines& lines) {
  return (static_cast<uint64_t>(lines.length) + kStrip - 1) / kStrip;
}
// Philox's counter for the strip that holds this element.
NG_PORTABLE uint64_t noise_counter(const BlockLines& lines, int64_t line, uint64_t position) {
  return lines.first_counter + line * strips_in_line(lines) + position / kStrip;
}

// The noise of elements 2 * pair and 2 * pair + 1, in the halves of a word. There are eight bits to an
// element, so two elements share two: the highest of one, which are the lowest of the other.
NG_PORTABLE uint32_t pair_noise(const RandomBits& noise, int pair) {
  return noise.words[pair / 2] >> (pair % 2 * (16 - kNoiseBits)) & 0x01FF01FFU;
}

template <int kSpan>
NG_PORTABLE void butterflies(float* x) {
  for (int pair = 0; pair < kStrip / 2; ++pair) {
    const int i = pair / kSpan * 2 * kSpan + pair % kSpan;
    const float sum = x[i] + x[i + kSpan];
    x[i + kSpan] = x[i] - x[i + kSpan];
    x[i] = sum;
  }
}

// x * diag(d) * H / 4, where H is Sylvester's Hadamard matrix and d a fixed vector of signs: it is constant,
// so it compiles to 64 additions.
NG_PORTABLE void random_hadamard(float* x) {
  constexpr uint32_t kNegated = 0b1101'0111'1110'1000;
  for (int i = 0; i < kStrip; ++i) x[i] = (kNegated >> i & 1) != 0 ? -x[i] : x[i];
  butterflies<1>(x);
  butterflies<2>(x);
  butterflies<4>(x);
  butterflies<8>(x);
  for (int i = 0; i < kStrip; ++i) x[i] *= 0.25F;
}

}  // namespace ng

#pragma once

#include "core/formats.h"

namespace ng {

// Square, because columnwise scaling blocks span this many rows.
inline constexpr int kTileSize = 128;
inline constexpr int kTileThreads = 256;

struct WriterParams {
  int64_t rows;
  int64_t cols;  // Of one half.
  MatrixRef plain;
  MatrixRef rowwise;
  MatrixRef columnwise;
  int64_t columnwise_length;  // Bytes to write in each row of `columnwise`; those past `rows` are zero.
  int64_t columnwise_vector_length;  // How many of them can be written as aligned vectors.
  float* column_sums;                // [row tiles, halves * cols]
  float* amax;
  bool descends;   // See tile_index() in producer.cuh.
  DType rounding;  // Values are rounded to this type before they are measured or quantized.

  // The scale is *given_scale, or else comes from *measured_amax.
  const float* given_scale;
  const float* measured_amax;
  DType format;
  bool power_of_two;
  float amax_epsilon;
  float* scale;
  float* scale_inv;
};

// The scale that takes `amax` to `target`, or `fallback` if amax says nothing.
NG_PORTABLE float scale_for(float amax, float target, float fallback) {
  if (!(amax > 0.0F && amax <= kFloatMax)) return fallback;
  const float scale = target / amax;
  return scale > kFloatMax ? kFloatMax : scale;
}

NG_PORTABLE float writer_scale(const WriterParams& p) {
  const uint32_t kept_bits = p.power_of_two ? 0xFF800000U : 0xFFFFFFFFU;
  if (p.given_scale != nullptr) return float_of(bits_of(*p.given_scale) & kept_bits);
  const float amax = *p.measured_amax < p.amax_epsilon ? p.amax_epsilon : *p.measured_amax;
  return float_of(bits_of(scale_for(amax, largest_finite(p.format), 1.0F)) & kept_bits);
}

NG_PORTABLE void record_scale(const WriterParams& p, float scale) {
  if (p.scale != nullptr) *p.scale = scale;
  if (p.scale_inv != nullptr) *p.scale_inv = 1.0F / scale;
}

}  // namespace ng

#pragma once

#include "ops/quantize/block_params.h"

namespace ng {

inline constexpr int kSwizzleThreads = 256;

struct SwizzleParams {
  ScalesRef scales;
  int64_t rows;
  int64_t length;  // Of a line, in elements: whole blocks.
  int64_t tiles_across;
  int64_t word_count;
  uint32_t* words;
};

// A word holds the scales of four consecutive blocks of one line.
template <Blocks kBlocks>
NG_PORTABLE uint32_t swizzled_word(const SwizzleParams& p, int64_t index) {
  constexpr int kServed = kBlocks == Blocks::kNvfp4 ? 16 : 32;  // Elements to a byte.
  const int64_t tile = index / 128;
  const int64_t line = tile / p.tiles_across * 128 + index % 4 * 32 + index % 128 / 4;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const int64_t position = (tile % p.tiles_across * 4 + i) * kServed;
    if (line >= p.rows || position >= p.length) continue;
    if constexpr (scale_dtype(kBlocks) == DType::kFloat32) {
      word |= bits_of(p.scales.at<kBlocks>(line, position)) >> 23 << 8 * i;
    } else {
      word |= uint32_t{p.scales.at<kBlocks>(line, position)} << 8 * i;
    }
  }
  return word;
}

}  // namespace ng

#pragma once

#include "ops/quantize/block_params.h"

namespace ng {

// What all of an operand's values are multiplied by.
struct TensorFactor {
  const float* scale;  // Null for a factor of one.
  float divisor;

  NG_PORTABLE float value() const { return scale == nullptr ? 1.0F : *scale / divisor; }
};

struct DequantizeParams {
  MatrixRef codes;
  ScalesRef block_scales;
  TensorFactor factor;

  // That of the block which holds this element.
  template <Blocks kBlocks>
  NG_PORTABLE float block_scale(int64_t row, int64_t col) const {
    if constexpr (kBlocks == Blocks::kNone) {
      return 1.0F;
    } else if constexpr (kBlocks == Blocks::kMx) {
      return e8m0_value(block_scales.at<kBlocks>(row, col));
    } else if constexpr (kBlocks == Blocks::kNvfp4) {
      return e4m3{{block_scales.at<kBlocks>(row, col)}}.decode();
    } else {
      return block_scales.at<kBlocks>(row, col);
    }
  }
};

}  // namespace ng

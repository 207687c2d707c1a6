#pragma once

#include "ops/grouped/groups_params.h"
#include "ops/quantize/dequantize_params.h"

namespace ng {

struct ListedCodesParams {
  DequantizeParams common;  // Without its addresses.
  Divisor rows;             // Of each matrix.
  MatrixList codes;
  MatrixList block_scales;
  MatrixList factors;

  NG_PORTABLE DequantizeParams of(int matrix) const {
    DequantizeParams p = common;
    p.codes.data = codes.data[matrix];
    p.block_scales.data = block_scales.data[matrix];
    p.factor.scale = static_cast<const float*>(factors.data[matrix]);
    return p;
  }
};

}  // namespace ng

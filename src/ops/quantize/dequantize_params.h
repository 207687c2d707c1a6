#pragma once

#include "core/portable.h"

namespace ng {

struct DequantizeParams {
  MatrixRef codes;
  const float* scale_inv;
};

}  // namespace ng

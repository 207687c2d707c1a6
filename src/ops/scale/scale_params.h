#pragma once

#include "core/portable.h"

namespace ng {

struct ScaledParams {
  MatrixRef x;
  float factor;
  float addend;
};

}  // namespace ng

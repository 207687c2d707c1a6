#pragma once

#include "ops/rope/rope_params.h"

namespace ng::pipelined {

struct SummedRopeParams {
  RopeParams rope;
  const float* sums;  // As BackwardParams::query_sums.
  TokenGrid tokens;
  int query_tiles;
  float scale;
};

}  // namespace ng::pipelined

#pragma once

#include "ops/rope/rope_params.h"

namespace ng {

inline constexpr int kQkNormThreads = 256;

// Its kernels also take RopeParams, whose x is the packed input. Arrays are indexed by the kind of head.
struct QkNormParams {
  MatrixRef sorted[3];  // y, or its gradient, with a row for each token.
  MatrixRef gamma[2];
  MatrixRef beta[2];
  int heads[3];
  int tokens;
  float gamma_offset;
  float epsilon;
  float weight;  // Of each channel in the statistics: 1 for the L2 norm, and otherwise 1 / head size.
  bool normalizes;
  bool centers;
  bool before_rope;

  // On a GPU: the bundles of heads in a token, and where the blocks' tasks for each kind end.
  Divisor bundles[3];
  int task_ends[3];

  // Backward.
  MatrixRef grad_x;
  // [partial_rows, 2, 2, head size]: for queries and for keys, the sums for gamma and for beta. Null if there
  // are no parameters.
  float* partials;
  int partial_rows;
};

}  // namespace ng

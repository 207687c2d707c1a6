// One product of a caller's matrices, each plain or quantized. It has no backward pass.
#pragma once

#include <optional>

#include "layers/stored_matrix.h"

namespace ng::layers {

// A tensor, or else stored codes, seen as a matrix.
struct Factor {
  Tensor plain;
  std::optional<StoredMatrix> stored;
  bool transposed = false;  // The product sums down its columns, and not along its rows.
};

// out = f(alpha * a * b^T + bias) + beta * out. With `gelu_input`, f is GELU, and writes its argument there;
// or, for a `gradient`, f multiplies by GELU's derivative at that tensor.
struct GemmArguments {
  Factor a;
  Factor b;
  Tensor out;
  Tensor bias;
  float alpha = 1;
  float beta = 0;
  Tensor gelu_input;
  bool gradient = false;
  Tensor column_sums;  // Takes those of `a` as it lies: a bias gradient.
  bool fast_accumulation = false;
  bool tf32 = false;
};

void plan_gemm(Pass& pass, const GemmArguments& arguments);

}  // namespace ng::layers

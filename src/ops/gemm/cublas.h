// cuBLASLt, opened at run time, in the row-major terms of gemm.h.
#pragma once

#include <functional>

#include "ops/quantize/block_params.h"
#include "runtime/program.h"

namespace ng::ops::cublas {

// What NVIDIA recommends for Hopper and later.
inline constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

struct Matrix {
  DType dtype;                    // Bytes stand for E2M1.
  bool transposed;                // Columns are contiguous, and not rows.
  int64_t leading_dimension;      // In elements.
  int64_t alignment;              // In bytes.
  Blocks blocks = Blocks::kNone;  // Their scales are as lay_out_scales() or swizzle_scales() leaves them.
};

// out[m, n] = a[m, k] * b[n, k]^T + bias + addend.
struct Product {
  int device;
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix a;
  Matrix b;
  Matrix addend;
  Matrix out;
  bool has_bias;
  bool has_addend;
  bool device_factors;  // Pointers::alpha and beta multiply the product and the addend.
  bool fast_accumulation;
  bool tf32;
};

struct Pointers {
  const void* a;
  const void* b;
  const void* a_scale_inv;
  const void* b_scale_inv;
  const float* alpha;
  const float* beta;
  const void* bias;
  const void* addend;
  void* out;
  void* workspace;
};

// Needs no device: the algorithm is chosen on the first run, and shared by equal products.
std::function<void(const Pointers&, Stream)> plan(const Product& product);

}  // namespace ng::ops::cublas

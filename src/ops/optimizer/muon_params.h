// The elementwise stages of Newton-Schulz, on a stack of matrices. Each begins a multiple of kMuonChunk
// elements after the one before, so whole runs can be moved past its end.
#pragma once

#include "core/formats.h"

namespace ng {

inline constexpr int kMuonThreads = 256;
inline constexpr int kMuonRun = 8;
inline constexpr int kMuonChunk = kMuonThreads * kMuonRun;

struct MatrixStack {
  bf16* data;
  int64_t count;
  int64_t size;

  NG_PORTABLE int64_t chunks_each() const { return ceil_div(size, kMuonChunk); }
  NG_PORTABLE int64_t pitch() const { return chunks_each() * kMuonChunk; }
};

// x /= max(norm, eps)
struct NormalizeParams {
  MatrixStack stack;
  const float* norms;
  float eps;

  NG_PORTABLE float factor(int64_t matrix) const {
    return 1.0F / (norms[matrix] < eps ? eps : norms[matrix]);
  }
};

// gram = a I + b gram + c square
struct PolynomialParams {
  MatrixStack stack;
  const float* squares;
  int64_t side;
  float a;
  float b;
  float c;

  NG_PORTABLE float value(float gram, float square, bool on_diagonal) const {
    return (on_diagonal ? a : 0.0F) + b * gram + c * square;
  }
};

}  // namespace ng

// A norm over each query and key head, joined to RoPE and to the sorting of packed heads: one trip through
// memory, computed in FP32 and rounded once.
#pragma once

#include <string_view>
#include <vector>

#include "ops/rope/rope.h"

namespace ng::ops {

enum class HeadNorm : uint8_t {
  kNone,
  kL2,    // x / sqrt(sum(x^2) + epsilon), without parameters.
  kRms,   // With gamma.
  kLayer  // With gamma, and optionally beta.
};

// Each is [head size]. Those of a kind of head that the input lacks are not used.
struct QkNormParameters {
  Tensor query_gamma;
  Tensor query_beta;
  Tensor key_gamma;
  Tensor key_beta;
};

struct QkNorm {
  HeadNorm kind = HeadNorm::kNone;
  QkNormParameters parameters;  // Of one high-precision type.
  float epsilon = 1e-6F;
  bool zero_centered = false;  // The factor is 1 + gamma.
  bool before_rope = false;

  explicit operator bool() const { return kind != HeadNorm::kNone; }
  // All that the gradient reads, for Program::keep().
  std::vector<Tensor> tensors() const {
    return {parameters.query_gamma, parameters.query_beta, parameters.key_gamma, parameters.key_beta};
  }
};

// The three kinds of head, each with the axes of x and any strides. A kind that x lacks is absent or empty.
struct SortedHeads {
  Tensor query;
  Tensor key;
  Tensor value;

  // The parts of a tensor that holds all queries, then all keys, then all values.
  static SortedHeads of(const Tensor& sorted, int64_t kv_heads);
};

inline constexpr int64_t kLargestNormalizedHead = 1024;

// x is as for rotate(), and `rope` says how its heads are packed, with or without angles. A separate tensor
// of keys counts as one of queries. Values are copied, unless y.value is absent.
void normalize_heads(Program& program, std::string_view op, const QkNorm& norm, const Rope& rope,
                     const Tensor& x, const SortedHeads& y);

// The statistics are found again from x, which is not read without a norm. grad_x has the shape and head
// order of x; its values' part is left alone if grad_y.value is absent. Absent parameter gradients are
// skipped, and the others may have any high-precision type.
void normalize_heads_backward(Program& program, std::string_view op, const QkNorm& norm, const Rope& rope,
                              const Tensor& x, const SortedHeads& grad_y, const Tensor& grad_x,
                              const QkNormParameters& gradients);

}  // namespace ng::ops

// y = softmax(scale * x) over the last axis, without the masked elements, computed in FP32 and rounded once.
// Masked elements are zero, and so is a row that has no others.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// Query i sees key j if j <= i, or if j - keys <= i - queries.
enum class Causality : uint8_t { kNone, kTopLeft, kBottomRight };

struct Softmax {
  float scale = 1;
  Causality causality = Causality::kNone;
  Tensor mask;  // Optional bytes that broadcast to x. Any but zero masks its element out.
  // Optional, [heads] or [1, heads, 1, 1]: a further score in each row, which is not scaled and has no place
  // in y.
  Tensor offsets;
};

// x and y are [batch, heads, queries, keys], of which the first three axes may be left out in that order.
// `offset_shares` is optional and contiguous FP32 [rows]: the probability that the offset takes.
void softmax(Program& program, std::string_view op, const Softmax& problem, const Tensor& x, const Tensor& y,
             const Tensor& offset_shares);

// Reads neither the mask nor the offsets. Where y is zero, grad_y counts as zero, whatever it holds.
// grad_offsets is optional, and needs `offset_shares`.
void softmax_backward(Program& program, std::string_view op, const Softmax& problem, const Tensor& y,
                      const Tensor& offset_shares, const Tensor& grad_y, const Tensor& grad_x,
                      const Tensor& grad_offsets);

}  // namespace ng::ops

// The scaled, masked softmax over the last axis.
#ifndef NARROWGAUGE_SOFTMAX_H_
#define NARROWGAUGE_SOFTMAX_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

enum {
  NG_CAUSALITY_NONE = 0,
  NG_CAUSALITY_TOP_LEFT = 1,     // Query i sees key j if j <= i.
  NG_CAUSALITY_BOTTOM_RIGHT = 2  // Query i sees key j if j - keys <= i - queries.
};

typedef struct ng_softmax_options {
  size_t struct_size;
  int32_t causality;  // NG_CAUSALITY_*.
  int32_t reserved;   // Zero.
  // Optional bool or uint8 that broadcasts to x. True masks an element out, on top of `causality`.
  const DLTensor* mask;
  // Optional, wide [heads] or [1, heads, 1, 1]: a further score in each row, which is not scaled and has no
  // place in y. Zeros give the off-by-one softmax.
  const DLTensor* offsets;
} ng_softmax_options;

// y = softmax(scale * x), computed in FP32. Masked elements are zero, and so is a row that has no others.
//
// x is wide [batch, heads, queries, keys], of which the first three axes may be left out in that order, and y
// has its shape and dtype. `offset_shares` is contiguous float32 with an element for each row: the
// probability that the offset takes. It and `options` are optional.
ng_status ng_softmax(const DLTensor* x, double scale, const ng_softmax_options* options, const DLTensor* y,
                     const DLTensor* offset_shares, ng_stream stream);

// grad_x = scale * y * (grad_y - sum(y * grad_y)), given the scale and the options of forward. Where y is
// zero, grad_y counts as zero, even if it is infinite or NaN. grad_offsets is optional, and needs
// `offset_shares`.
ng_status ng_softmax_backward(const DLTensor* grad_y, const DLTensor* y, const DLTensor* offset_shares,
                              double scale, const ng_softmax_options* options, const DLTensor* grad_x,
                              const DLTensor* grad_offsets, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_SOFTMAX_H_

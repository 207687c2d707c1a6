// All the arguments of one forward or backward pass, which is what a back end is chosen for and given.
#pragma once

#include <vector>

#include "ops/attention/attention.h"

namespace ng::ops {

struct AttentionPass : Attention {
  Tensor out;
  Tensor log_sum_exp;
  Tensor grad_out;  // Absent in forward, as are the gradients.
  AttentionGradients gradients;
  // The op adds these after the choice. It also makes `alibi_slopes` and `sink_logits` contiguous FP32, with
  // their defaults filled in, and the page table and the extents contiguous.
  Tensor query_spans;  // INT32 [sequences, 2], each a Span. Absent where Side::span() needs none.
  Tensor key_spans;
  Tensor row_max;  // Like log_sum_exp. Present in a forward pass that wants the largest score.

  // A pass of training whose other tensors are contiguous. They have no memory, so it can only be looked at.
  static AttentionPass model(const Attention& attention, bool backward) {
    const Tensor& query = attention.query;
    const auto tensor = [&](DType dtype, const Dims& shape) {
      return Tensor::stand_in(dtype, shape, query.buffer);
    };
    AttentionPass pass{attention, tensor(query.dtype, query.shape.with_last(attention.value.cols())),
                       tensor(DType::kFloat32, {query.size(0), query.size(2), query.size(1)})};
    if (!backward) return pass;
    pass.grad_out = pass.out;
    pass.gradients = {tensor(query.dtype, query.shape), tensor(query.dtype, attention.key.shape),
                      tensor(query.dtype, attention.value.shape)};
    return pass;
  }

  bool is_backward() const { return static_cast<bool>(grad_out); }

  // The floating-point tensors that the pass reads, and those that it writes.
  std::vector<Tensor*> inputs() {
    if (is_backward()) return {&query, &key, &value, &out, &log_sum_exp, &grad_out};
    return {&query, &key, &value};
  }
  std::vector<Tensor*> outputs() {
    if (is_backward()) return {&gradients.query, &gradients.key, &gradients.value};
    if (log_sum_exp) return {&out, &log_sum_exp};
    return {&out};
  }
};

}  // namespace ng::ops

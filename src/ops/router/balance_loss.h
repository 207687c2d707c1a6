// The loss that spreads tokens over experts:
//
//   coefficient * experts / (topk * tokens^2) * the sum over t and e of probs[t, e] * counts[e]
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

struct BalanceLoss {
  Tensor counts;  // Real, int32 or int64, with one element for each column of the probabilities.
  // These need not be the sizes of `probs`, which may be one rank's rows, or several sequences side by side.
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t topk = 0;
  double coefficient = 0;
};

// `probs` is wide [..., columns], and `loss` has one wide element.
void balance_loss(Program& program, std::string_view op, const BalanceLoss& problem, const Tensor& probs,
                  const Tensor& loss);
void balance_loss_backward(Program& program, std::string_view op, const BalanceLoss& problem,
                           const Tensor& grad_loss, const Tensor& grad_probs);

}  // namespace ng::ops

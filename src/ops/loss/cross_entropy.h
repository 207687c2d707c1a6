// Cross entropy over the last axis. With smoothing e, and V classes:
//   loss = (1 - e) * (lse - x[target]) + e * (lse - sum(x) / V),  lse = log(sum(exp(x))).
#pragma once

#include <string_view>

#include "ops/collective/ranks.h"
#include "runtime/program.h"

namespace ng::ops {

struct CrossEntropy {
  Tensor logits;   // [..., classes]; never written.
  Tensor targets;  // [...], int32 or int64.
  float label_smoothing = 0;
  int64_t ignore_index = -100;  // Such a target has no loss and no gradient.
  bool mean = false;            // One loss: the mean over the targets that are not ignored, or 0 if all are.
  // If there are any, rank r has the r-th share of the classes. Targets and losses are the same on all.
  Ranks ranks;
};

// The shape of the FP32 statistics that forward leaves for backward.
Dims cross_entropy_statistics_shape(const CrossEntropy& problem);

// `loss` is FP32, shaped like the targets or, for a mean, a scalar. `op` is the name for messages.
void cross_entropy(Program& program, std::string_view op, const CrossEntropy& problem, const Tensor& loss,
                   const Tensor& statistics);

// `grad_loss` is shaped like the loss, and `grad_logits` like the logits.
void cross_entropy_backward(Program& program, std::string_view op, const CrossEntropy& problem,
                            const Tensor& statistics, const Tensor& grad_loss, const Tensor& grad_logits);

}  // namespace ng::ops

// Cross entropy's parameters, and the arithmetic on whole rows that both back ends share.
#pragma once

#include "core/math.h"
#include "ops/integers_params.h"

namespace ng {

inline constexpr int kLossThreads = 256;
inline constexpr int kLossRunsInFlight = 4;

// All that the loss and its gradient need to know of a row. Summaries of parts of a row merge: take the
// larger `max`, rescale each `sum_exp` to it, and add the rest.
struct RowSummary {
  float max = -kFloatMax;  // Never minus infinity, so that x - max is a number when x is.
  float sum_exp = 0;       // Of x - max.
  float mean = 0;          // The sum of x / classes, which cannot overflow as the sum of x may.
  float at_target = 0;
};

struct CrossEntropyParams {
  int64_t rows;
  int64_t classes;      // Those that `logits` has,
  int64_t first_class;  // from this one on,
  int64_t all_classes;  // among so many.
  int64_t ignore_index;
  float smoothing;
  float inverse_classes;
  MatrixRef logits;
  MatrixRef targets;  // One column, as are `losses` and `grad_losses`.
  RowSummary* summaries;
  float* counted;  // How many targets are not ignored. Null unless the loss is a mean.

  // Forward.
  MatrixRef losses;
  float* mean_loss;
  const RowSummary* parts;  // [part_count, rows]: those of each rank's classes.
  int64_t part_count;

  // Backward.
  MatrixRef grad_losses;
  MatrixRef grad_logits;

  NG_PORTABLE int64_t target(int64_t row) const {
    return integer_at(targets.data, targets.dtype == DType::kInt32, row * targets.stride);
  }

  NG_PORTABLE bool is_class(int64_t target) const { return target >= 0 && target < all_classes; }
  // That of a class among the logits, or -1 if another rank has it.
  NG_PORTABLE int64_t column(int64_t target) const {
    return target >= first_class && target - first_class < classes ? target - first_class : -1;
  }

  // In the order of the ranks, so that all get the same bits.
  NG_PORTABLE RowSummary merged(int64_t row) const {
    RowSummary whole;
    for (int64_t i = 0; i < part_count; ++i) {
      const float max = parts[i * rows + row].max;
      whole.max = max > whole.max ? max : whole.max;
    }
    for (int64_t i = 0; i < part_count; ++i) {
      const RowSummary& part = parts[i * rows + row];
      whole.sum_exp += part.sum_exp * fast_exp(part.max - whole.max);
      whole.mean += part.mean;
      whole.at_target += part.at_target;
    }
    return whole;
  }

  NG_PORTABLE float& loss(int64_t row) const { return static_cast<float*>(losses.data)[row * losses.stride]; }

  // The loss less log(sum_exp). A term without weight is left out, since it may be infinite.
  NG_PORTABLE float margin(const RowSummary& summary) const {
    const float to_target = smoothing < 1 ? (1 - smoothing) * (summary.max - summary.at_target) : 0.0F;
    return smoothing > 0 ? to_target + smoothing * (summary.max - summary.mean) : to_target;
  }
};

// The gradient of a row's loss: weight * (softmax(x) - smoothing / classes - (1 - smoothing) * one_hot).
class RowGradient {
 public:
  NG_PORTABLE RowGradient(const CrossEntropyParams& p, int64_t row)
      : max_(p.summaries[row].max),
        inverse_sum_(1.0F / p.summaries[row].sum_exp),
        label_elsewhere_(p.smoothing * p.inverse_classes),
        label_at_target_(1 - p.smoothing + label_elsewhere_),
        weight_(static_cast<const float*>(p.grad_losses.data)[row * p.grad_losses.stride] /
                (p.counted == nullptr ? 1.0F : *p.counted)) {}

  NG_PORTABLE float operator()(float x, bool is_target) const {
    return weight_ * (fast_exp(x - max_) * inverse_sum_ - (is_target ? label_at_target_ : label_elsewhere_));
  }

 private:
  float max_;
  float inverse_sum_;
  float label_elsewhere_;
  float label_at_target_;
  float weight_;
};

}  // namespace ng

// Cross entropy over the last axis. With smoothing e, V classes and lse = log(sum(exp(x))):
//
//   loss = (1 - e) * (lse - x[target]) + e * (lse - sum(x) / V)
//   grad_x = grad_loss * (softmax(x) - e / V - (1 - e) * onehot(target))
//
// `logits` is wide [..., V], and is never written. `targets` is int32 or int64 [...]. A target that equals
// `ignore_index` has no loss and no gradient. Any other that is not a class is NG_INVALID_ARGUMENT on the
// CPU; a GPU, which the call does not wait for, makes that row's loss and gradient NaN. `options` is
// optional.
#ifndef NARROWGAUGE_CROSS_ENTROPY_H_
#define NARROWGAUGE_CROSS_ENTROPY_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ng_reduction;
enum {
  NG_REDUCTION_NONE = 0,  // A loss for each target.
  NG_REDUCTION_MEAN = 1   // One loss: the mean over the targets that are not ignored, or 0 if all are.
};

typedef struct ng_cross_entropy_options {
  size_t struct_size;
  ng_reduction reduction;
  int32_t reserved;  // Zero.
  double label_smoothing;
} ng_cross_entropy_options;

// Sets *count to the length of `statistics` for these arguments. Their memory is not read.
ng_status ng_cross_entropy_statistics_count(const DLTensor* logits, const DLTensor* targets,
                                            const ng_cross_entropy_options* options, int64_t* count);

// `loss` is float32, of the shape of `targets` or, for a mean, with no dimensions. `statistics`, which is
// optional, is contiguous float32 [count]; its contents mean something only to backward.
ng_status ng_cross_entropy(const DLTensor* logits, const DLTensor* targets, int64_t ignore_index,
                           const ng_cross_entropy_options* options, const DLTensor* loss,
                           const DLTensor* statistics, ng_stream stream);

// Takes the arguments and the statistics of forward. grad_loss is like the loss, and grad_logits like logits.
ng_status ng_cross_entropy_backward(const DLTensor* grad_loss, const DLTensor* logits,
                                    const DLTensor* targets, const DLTensor* statistics, int64_t ignore_index,
                                    const ng_cross_entropy_options* options, const DLTensor* grad_logits,
                                    ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_CROSS_ENTROPY_H_

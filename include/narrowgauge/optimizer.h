// Adam, SGD, Muon and the QK clip. Arithmetic is in FP32, and results are those of torch.optim. A state that
// is narrower is rounded stochastically, with noise that depends on the step and the element's index alone.
#ifndef NARROWGAUGE_OPTIMIZER_H_
#define NARROWGAUGE_OPTIMIZER_H_

#include "narrowgauge/multi_tensor.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// Lists of one length, whose tensors at one place have one shape. All but the gradients are written. Only
// masters and moments may have scales. A list or an entry that does not apply is NULL.
typedef struct ng_weights {
  size_t struct_size;
  const ng_tensor_list* gradients;
  const ng_tensor_list* parameters;  // Optional where there is a master.
  const ng_tensor_list* masters;     // The values that are updated. The parameter becomes their rounding.
  // In place of a master, for a bfloat16 parameter: contiguous int16, which added to the parameter's bits
  // times 2^16 give those of a float32 master.
  const ng_tensor_list* remainders;
  const ng_tensor_list* first_moments;   // Or momentum buffers.
  const ng_tensor_list* second_moments;  // Adam's.
} ng_weights;

// Every tensor is optional, and has one element.
typedef struct ng_step_options {
  size_t struct_size;
  double weight_decay;
  int32_t decoupled_decay;  // Shrink the weights, as AdamW does and Muon always does.
  int32_t bias_correction;  // Adam's.
  int32_t nesterov;         // SGD's and Muon's.
  int32_t first_run;        // SGD's: the momentum buffers become the gradients, whatever they hold.
  int64_t step;             // This step's number, from 1.
  // int32, in place of `step`: the steps done so far. The call adds 1, unless it is skipped.
  const DLTensor* step_count;
  const DLTensor* lr;             // float32, in place of the argument.
  const DLTensor* skip;           // int32 or float32. Unless it is zero, nothing changes.
  const DLTensor* inverse_scale;  // float32. It multiplies the gradients.
  // float32, from ng_norm_tensors. The gradients are scaled so that this times inverse_scale is at most
  // max_grad_norm.
  const DLTensor* gradient_norm;
  double max_grad_norm;
} ng_step_options;

// `options` is optional in these three.
ng_status ng_adam(const ng_weights* weights, double lr, double beta1, double beta2, double eps,
                  const ng_step_options* options, ng_stream stream);
ng_status ng_sgd(const ng_weights* weights, double lr, double momentum, double dampening,
                 const ng_step_options* options, ng_stream stream);

enum {
  NG_MUON_RATE_ORIGINAL = 0,    // The rate of a [rows, cols] matrix is lr * sqrt(max(1, rows / cols)).
  NG_MUON_RATE_MATCH_ADAMW = 1  // It is lr * 0.2 * sqrt(max(rows, cols)).
};

// X becomes (a + b G + c G G) X with G = X X^T, `steps` times, in bfloat16.
typedef struct ng_newton_schulz {
  size_t struct_size;
  double a, b, c;  // All zero means 3.4445, -4.775 and 2.0315.
  double eps;      // The least norm that X is first divided by. Zero means 1e-7.
  int32_t steps;   // Zero means 5.
  int32_t rate;    // NG_MUON_RATE_*.
} ng_newton_schulz;

// The parameters are matrices. `iteration` is optional.
ng_status ng_muon(const ng_weights* weights, double lr, double momentum, const ng_newton_schulz* iteration,
                  const ng_step_options* options, ng_stream stream);

// A weight [rows, cols] or a bias [rows] that makes one layer's queries, its keys, or both. The rows of key
// head g begin at key_row + g * key_stride, and those of the query heads that share it at query_row +
// g * query_stride. A stride of zero says that the tensor has no such rows.
typedef struct ng_projection {
  size_t struct_size;
  const DLTensor* tensor;
  const DLTensor* max_logit;  // Contiguous float32 [query heads], as from ng_attention.
  int64_t kv_heads;
  int64_t head_size;
  int64_t query_row;
  int64_t query_stride;
  int64_t key_row;
  int64_t key_stride;
} ng_projection;

// Where r = threshold / max_logit is between 0 and 1, multiplies that head's queries by r^alpha and its keys
// by r^(1 - alpha). Where heads share a key, the queries take all of r.
ng_status ng_qk_clip(const ng_projection* const* projections, int64_t count, double threshold, double alpha,
                     ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_OPTIMIZER_H_

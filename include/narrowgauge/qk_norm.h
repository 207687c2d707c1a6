// A norm over each query and key head, joined to RoPE; and the L2 norm by itself.
#ifndef NARROWGAUGE_QK_NORM_H_
#define NARROWGAUGE_QK_NORM_H_

#include "narrowgauge/rope.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

enum {
  NG_QK_NORM_L2 = 0,    // x / sqrt(sum(x^2) + epsilon), without parameters.
  NG_QK_NORM_RMS = 1,   // As ng_rms_norm.
  NG_QK_NORM_LAYER = 2  // As ng_layer_norm.
};

// The norms' parameters, or their gradients. Each is wide [head size].
typedef struct ng_qk_norm_tensors {
  size_t struct_size;
  const DLTensor* query_gamma;
  const DLTensor* query_beta;
  const DLTensor* key_gamma;
  const DLTensor* key_beta;
} ng_qk_norm_tensors;

typedef struct ng_qk_norm_options {
  size_t struct_size;
  int32_t norm;                 // NG_QK_NORM_*.
  int32_t zero_centered_gamma;  // Flag: the factor is 1 + gamma, added in FP32.
  int64_t before_rope;          // Flag: the norm comes first, and otherwise RoPE does.
  // Of one dtype. A gamma is needed for each kind of head that x has, except with the L2 norm. Betas are
  // optional, for LayerNorm.
  const ng_qk_norm_tensors* parameters;
  // Optional: how the heads of x are packed, and the tokens' positions. Without kv_heads, all are queries.
  const ng_rope_options* rope;
} ng_qk_norm_options;

// ng_rope, with each query and key head also normalized, in FP32 and rounded once. x, y and `angles` are as
// there, but `angles` is always optional, and the head size is at most 1,024. `options` is optional.
ng_status ng_qk_norm(const DLTensor* x, const DLTensor* angles, double epsilon,
                     const ng_qk_norm_options* options, const DLTensor* y, ng_stream stream);

// grad_y has the head order of y, and grad_x that of x. `grad_parameters` and each of its members are
// optional. Their sums are taken in a fixed order.
ng_status ng_qk_norm_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* angles,
                              double epsilon, const ng_qk_norm_options* options, const DLTensor* grad_x,
                              const ng_qk_norm_tensors* grad_parameters, ng_stream stream);

// y = x / sqrt(sum(x^2) + epsilon) over the last axis, of any length. The tensors have one shape and one wide
// dtype.
ng_status ng_l2_norm(const DLTensor* x, double epsilon, const DLTensor* y, ng_stream stream);
ng_status ng_l2_norm_backward(const DLTensor* grad_y, const DLTensor* x, double epsilon,
                              const DLTensor* grad_x, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_QK_NORM_H_

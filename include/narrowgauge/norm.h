// LayerNorm and RMSNorm over the last axis.
//
// x is wide [..., K], with M rows, and y has its shape and dtype. gamma is [K], of any wide dtype. `mean` and
// `inverse_deviation` are contiguous float32 [M]: optional outputs of forward, and inputs of backward.
// `options` is optional.
#ifndef NARROWGAUGE_NORM_H_
#define NARROWGAUGE_NORM_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef struct ng_norm_options {
  size_t struct_size;
  int32_t zero_centered_gamma;  // Flag: the factor is 1 + gamma, added in FP32.
  int32_t sm_margin;            // Multiprocessors that a GPU's row kernels leave free for other work.
} ng_norm_options;

// y = (x - mean) * inverse_deviation * gamma + beta, where inverse_deviation = 1 / sqrt(variance + epsilon)
// and the variance is biased. beta is optional, and of the shape and dtype of gamma.
ng_status ng_layer_norm(const DLTensor* x, const DLTensor* gamma, const DLTensor* beta, double epsilon,
                        const ng_norm_options* options, const ng_output* y, const DLTensor* mean,
                        const DLTensor* inverse_deviation, ng_stream stream);

// y = x * inverse_deviation * gamma, where inverse_deviation = 1 / sqrt(mean(x^2) + epsilon).
ng_status ng_rms_norm(const DLTensor* x, const DLTensor* gamma, double epsilon,
                      const ng_norm_options* options, const ng_output* y, const DLTensor* inverse_deviation,
                      ng_stream stream);

// With n = (x - mean) * inverse_deviation and g = grad_y * gamma:
//
//   grad_x = (g - mean(g) - n * mean(g * n)) * inverse_deviation + grad_residual
//   grad_gamma = the sum over rows of grad_y * n;  grad_beta = the sum over rows of grad_y
//
// grad_y, grad_residual and grad_x have the shape and dtype of x; grad_gamma and grad_beta are wide [K].
// grad_residual and the three results are optional.
ng_status ng_layer_norm_backward(const DLTensor* grad_y, const DLTensor* grad_residual, const DLTensor* x,
                                 const DLTensor* gamma, const DLTensor* mean,
                                 const DLTensor* inverse_deviation, const ng_norm_options* options,
                                 const DLTensor* grad_x, const DLTensor* grad_gamma,
                                 const DLTensor* grad_beta, ng_stream stream);

// The same, with n = x * inverse_deviation and without the term mean(g).
ng_status ng_rms_norm_backward(const DLTensor* grad_y, const DLTensor* grad_residual, const DLTensor* x,
                               const DLTensor* gamma, const DLTensor* inverse_deviation,
                               const ng_norm_options* options, const DLTensor* grad_x,
                               const DLTensor* grad_gamma, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_NORM_H_

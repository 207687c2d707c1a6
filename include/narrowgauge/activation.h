// Activations over the last axis. A gated one splits that axis into halves [a, b] and yields f(a) * b.
#ifndef NARROWGAUGE_ACTIVATION_H_
#define NARROWGAUGE_ACTIVATION_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ng_activation;
enum {
  NG_ACTIVATION_GELU = 0,    // x * (1 + tanh(0.79788456 x + 0.03567741 x^3)) / 2
  NG_ACTIVATION_GEGLU = 1,   // Gated.
  NG_ACTIVATION_QGELU = 2,   // x * sigmoid(1.702 x)
  NG_ACTIVATION_QGEGLU = 3,  // Gated.
  NG_ACTIVATION_RELU = 4,    // max(x, 0)
  NG_ACTIVATION_REGLU = 5,   // Gated.
  NG_ACTIVATION_SRELU = 6,   // max(x, 0)^2
  NG_ACTIVATION_SREGLU = 7,  // Gated.
  NG_ACTIVATION_SILU = 8,    // x * sigmoid(x)
  NG_ACTIVATION_SWIGLU = 9,  // Gated.
  // c * sigmoid(alpha * c) * (clamp(b, -limit, limit) + 1), where c = min(a, limit). Gradients pass at the
  // limits and vanish beyond them.
  NG_ACTIVATION_CLAMPED_SWIGLU = 10
};

typedef struct ng_activation_options {
  size_t struct_size;
  double limit;  // For clamped SwiGLU. Zero means 7.
  double alpha;  // For clamped SwiGLU. Zero means 1.702.
} ng_activation_options;

// x is wide [..., K]. y has its dtype, and is [..., K], or [..., K / 2] if gated. `options` is optional.
ng_status ng_activate(const DLTensor* x, ng_activation activation, const ng_activation_options* options,
                      const ng_output* y, ng_stream stream);

// grad_y is like y, and grad_x like x. The column sums of grad_x are the gradient of a bias inside x.
ng_status ng_activate_backward(const DLTensor* grad_y, const DLTensor* x, ng_activation activation,
                               const ng_activation_options* options, const ng_output* grad_x,
                               ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_ACTIVATION_H_

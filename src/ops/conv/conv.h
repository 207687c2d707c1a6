// Direct causal convolution: y[t] = activation(bias + the sum over j of weight[j] * x[t - j]).
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

struct Conv {
  Tensor x;       // [batch, channels, length].
  Tensor weight;  // In FIR order (see filter.h).
  Tensor bias;    // [channels]. Optional, as are all that follow.
  Tensor state;   // The samples before x, of shape state_shape().
  // Packed sequences, which have no state. A tap counts only if its token's id is that of the current token,
  // and a negative id gives 0.
  Tensor seq_idx;     // [batch, length].
  Tensor cu_seqlens;  // See offsets.h.
  bool silu = false;

  // Checks the arguments.
  Dims state_shape(std::string_view op) const;
};

// Each is like its argument, or absent.
struct ConvGradients {
  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor state;
};

// `final_state`, which is optional, gets the state for the samples after x.
void causal_conv1d(Program& program, std::string_view op, const Conv& problem, const Tensor& y,
                   const Tensor& final_state = {});
// Recomputes all that it needs from `problem`. `grad_final_state` is optional.
void causal_conv1d_backward(Program& program, std::string_view op, const Conv& problem, const Tensor& grad_y,
                            const Tensor& grad_final_state, const ConvGradients& gradients);

// For ops that take the arguments of these two.
void check_conv(std::string_view op, const Conv& problem, const Tensor& y, const Tensor& final_state);
void check_conv_backward(std::string_view op, const Conv& problem, const Tensor& grad_y,
                         const Tensor& grad_final_state, const ConvGradients& gradients);

}  // namespace ng::ops

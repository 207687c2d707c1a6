// The short and medium Hyena mixers: a projection convolution, two gates and a mixer convolution.
//
//   p_i = projection[3d + i] * x[3d + i],  u = p_1 p_2,  y[d] = p_0 (mixer[d] * u + skip[d] u)
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// Filters are in FIR order (see filter.h). The same struct says where their gradients go, each optional.
struct B2bConv {
  Tensor x;           // [batch, 3 * channels, length].
  Tensor projection;  // A filter over the channels of x.
  Tensor mixer;       // A filter over the channels of y.
  Tensor skip;        // [channels]. Optional.
  Tensor state;       // The samples before x, of shape state_shape(). Optional.

  // These check the arguments.
  Dims result_shape(std::string_view op) const;
  Dims state_shape(std::string_view op) const;
};

// `final_state`, which is optional, gets the state for the samples after x.
void b2b_conv(Program& program, std::string_view op, const B2bConv& problem, const Tensor& y,
              const Tensor& final_state);
// Recomputes all that it needs from `problem`. `grad_final_state` is optional.
void b2b_conv_backward(Program& program, std::string_view op, const B2bConv& problem, const Tensor& grad_y,
                       const Tensor& grad_final_state, const B2bConv& gradients);

}  // namespace ng::ops

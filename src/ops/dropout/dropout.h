// y = residual + dropout(x + bias), with each of the three steps optional.
//
// The mask is a function of the random state and the element's index, the same on every device, and is never
// stored: the gradient of x is this op again, on the gradient of y, without bias and residual.
#pragma once

#include <string_view>

#include "ops/quantize/producer.h"

namespace ng::ops {

struct Dropout {
  float probability = 0;
  Tensor random_state;  // Needed unless the probability is zero.

  explicit operator bool() const { return probability != 0; }
};

// `op` is the name for messages. The three tensors may differ in dtype; the result has that of x.
Producer bias_dropout_add(Program& program, std::string_view op, const Tensor& x, const Tensor& bias,
                          const Dropout& dropout, const Tensor& residual);

}  // namespace ng::ops

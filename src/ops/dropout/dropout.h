// y = residual + drop_path(dropout(x + bias)), with each of the four steps optional.
//
// The masks are functions of the random state and the element's index, the same on every device, and are
// never stored: the gradient of x is this op again, on the gradient of y, without bias and residual.
#pragma once

#include <string_view>
#include <vector>

#include "ops/collective/ranks.h"
#include "ops/quantize/producer.h"

namespace ng::ops {

struct Dropout {
  float probability = 0;
  Tensor random_state;  // Needed unless both probabilities are zero.
  // Drop path: that of dropping a whole sample. x, and its gradient, must then keep their axes: they are
  // [length, batch, ..., cols] if `sequence_first`, and otherwise [batch, length, ..., cols].
  float path_probability = 0;
  bool sequence_first = false;
  // INT32 [sequences + 1], if x is packed sequences, [tokens, cols]: the row at which each starts.
  Tensor starts;
  // x is this one of so many equal parts of a tensor's first axis, and gets its part of that tensor's masks.
  int64_t part = 0;
  int64_t parts = 1;
  // The levels of context parallelism. Their ranks are the outer factor of `parts`, and each has a share of
  // every sample. `starts` are then those of the whole sequences.
  std::vector<Ranks> sharers;

  explicit operator bool() const { return probability != 0 || path_probability != 0; }
};

// Gives `dropout` the random state of the first of its sharers, so that they drop the same samples whatever
// their seeds. Call it once, in the forward pass.
void agree_on_paths(Program& program, Dropout& dropout);

// `op` is the name for messages. The three tensors may differ in dtype; the result has that of x.
Producer bias_dropout_add(Program& program, std::string_view op, const Tensor& x, const Tensor& bias,
                          const Dropout& dropout, const Tensor& residual);

}  // namespace ng::ops

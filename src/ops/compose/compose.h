// Elementwise ops on values that have not been written either: one kernel computes a run of them.
//
// Each op's result is rounded to its type before the next reads it, as if it had been stored.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/quantize/producer.h"

namespace ng::ops {

// Stands in a producer's `template_prefix` for the run width, which only its writer knows.
inline constexpr char kWidthMark = '#';

// A producer that compose() can read: the identity, a norm, dequantized codes, or its own result.
struct Formula {
  Producer producer;
  int loads = 1;  // From memory, for each value. A thread holds them in registers for several rows.

  bool is_in_memory() const { return producer.source && producer.source.dtype == producer.dtype; }
  // Runs the row pass, if there is one. The values can then be computed any number of times.
  void prepare(Program& program);
  // After prepare(), preserves all that a later program needs to compute them again.
  void keep(Program& program) const;
};

// Plans an activation, its gradient, bias_dropout_add() or scale() on one matrix for each input, in the order
// of the producer's `Loaded`. Those that are twice as wide as a tile's row are read as two halves.
using ElementwiseOp = std::function<Producer(std::span<const Tensor>)>;

// Inputs are written to memory first only if the kernel would grow too large, or cannot yield them.
Formula compose(Program& program, std::vector<Formula> inputs, const ElementwiseOp& op);

}  // namespace ng::ops

// The queries' gradient as Hopper's backward pass leaves it: FP32 sums, in the order of its warps' registers.
// RoPE's gradient can read them there, and so spare the pass that would round them.
#pragma once

#include "ops/quantize/producer.h"

namespace ng::ops {

struct QuerySums {
  Tensor sums;  // Absent if attention has written the gradient itself.
  Dims shape;   // [batch, length, heads, head size]
  float scale = 1;

  // `gradient` is from rotate_backward(), on a tensor whose queries attention was to write. The result has
  // the same bits, and takes those from the sums.
  Producer feed(Producer gradient, bool sequence_first) const;
};

}  // namespace ng::ops

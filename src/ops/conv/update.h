// Decoding: a causal convolution of a few new samples, whose past is in a cache that is updated in place.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

struct ConvUpdate {
  Tensor x;       // [batch, channels, length], or [batch, channels] for a length of 1.
  Tensor state;   // [rows, channels, slots], with at least taps - 1 slots.
  Tensor weight;  // In FIR order.
  Tensor bias;    // Optional, as are the next two, which are int32 or int64 [batch].
  // The state is a ring, and sample i lands in slot (position + i) mod slots. Without positions, it becomes
  // the last samples of itself followed by x.
  Tensor positions;
  // Each batch index's row of the state; no two are the same. A negative one gives zeros and changes nothing.
  // One past the end throws on the CPU. A GPU, which is not waited for, gives NaN and changes nothing.
  Tensor rows;
  bool silu = false;
};

void causal_conv1d_update(Program& program, std::string_view op, const ConvUpdate& problem, const Tensor& y);

}  // namespace ng::ops

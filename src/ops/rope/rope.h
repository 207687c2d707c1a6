// Rotary position embedding: y = x * cos(angles) + rotate(x) * sin(angles) on each head's first channels.
#pragma once

#include <string_view>

#include "ops/quantize/producer.h"

namespace ng::ops {

struct Rope {
  // FP32 [positions, channels] or [positions, 1, 1, channels]. If they are absent, heads only move.
  Tensor query_angles;
  Tensor key_angles;
  bool interleaved = false;     // Pairs are (2i, 2i + 1), and otherwise (i, i + channels / 2).
  bool sequence_first = false;  // x is [length, batch, ...], and otherwise [batch, length, ...].
  // Zero if all heads are queries. Otherwise x is packed QKV with this many key heads and as many value
  // heads, which are not rotated, and y holds all queries, then all keys, then all values.
  int64_t kv_heads = 0;
  bool grouped = false;  // x holds each key head's queries, then that key, then its value.
};

// x is [length, batch, heads, head size] or [batch, length, heads, head size]. The producer's columns are a
// token's heads. `op` is the name for messages.
Producer rotate(Program& program, std::string_view op, const Rope& rope, const Tensor& x);
// The gradient of x, in the head order of x.
Producer rotate_backward(Program& program, std::string_view op, const Rope& rope, const Tensor& grad_y);

}  // namespace ng::ops

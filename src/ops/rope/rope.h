// Rotary position embedding: y = x * cos(angles) + rotate(x) * sin(angles) on each head's first channels.
#pragma once

#include <string_view>
#include <vector>

#include "ops/quantize/producer.h"
#include "ops/rope/positions.h"

namespace ng::ops {

struct Rope {
  // Wide [positions, channels] or [positions, 1, 1, channels]. If they are absent, heads only move.
  Tensor query_angles;
  Tensor key_angles;
  bool interleaved = false;     // Pairs are (2i, 2i + 1), and otherwise (i, i + channels / 2).
  bool sequence_first = false;  // x is [length, batch, ...], and otherwise [batch, length, ...].
  // Zero if all heads are queries. Otherwise x is packed QKV with this many key heads and as many value
  // heads, which are not rotated, and y holds all queries, then all keys, then all values. Packed KV is the
  // case of no queries.
  int64_t kv_heads = 0;
  bool grouped = false;  // x holds each key head's queries, then that key, then its value.
  Positions positions;

  // All that the gradient reads, for Program::keep().
  std::vector<Tensor> tensors() const {
    return {query_angles, key_angles, positions.starts, positions.offsets, positions.cu_lengths};
  }
};

// x is [length, batch, heads, head size] or [batch, length, heads, head size]; packed sequences may also be
// [tokens, heads, head size]. The producer's columns are a token's heads. `op` is the name for messages.
Producer rotate(Program& program, std::string_view op, const Rope& rope, const Tensor& x);
// The gradient of x, in the head order of x.
Producer rotate_backward(Program& program, std::string_view op, const Rope& rope, const Tensor& grad_y);

// The part of their checks that says whether x holds heads as `rope` describes.
void check_heads(std::string_view op, const Rope& rope, const char* name, const Tensor& x);

}  // namespace ng::ops

// Rotary position embedding, which can also sort the heads of packed QKV.
#ifndef NARROWGAUGE_ROPE_H_
#define NARROWGAUGE_ROPE_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef struct ng_rope_options {
  size_t struct_size;
  int32_t interleaved;     // Flag: pairs are channels (2i, 2i + 1), and otherwise (i, i + r / 2).
  int32_t sequence_first;  // Flag: x is [length, batch, ...], and otherwise [batch, length, ...].
  // Zero if all heads are rotated alike. Otherwise x is packed QKV with this many key heads and as many value
  // heads, which are not rotated, and y holds all queries, then all keys, then all values. Packed KV is the
  // case of no queries.
  int32_t kv_heads;
  // Flag, for packed QKV: x holds each key head's queries, then that key, then its value. Otherwise its heads
  // are in the order of y.
  int32_t grouped;
  const DLTensor* key_angles;  // Optional, for packed QKV: the angles of the keys, if they differ.

  // A token's position is its index in its sequence, unless these say otherwise. The tensors are optional,
  // int32 or int64, and on the device of x. On the CPU, a position that `angles` lacks or offsets that make
  // no sense are an error. A GPU is not waited for, so there the rotated channels become NaN.
  const DLTensor* start_positions;  // [sequences]: added to the positions of each sequence.
  // [sequences + 1], if sequences are packed: 0, and then where each ends, with any padding after it. x is
  // then [tokens, heads, head size], or has a batch of 1. Tokens past the last offset are padding.
  const DLTensor* cu_seqlens;
  // [sequences + 1]: the running total of their lengths without padding, which is copied and needs no angles.
  const DLTensor* cu_lengths;
  // Context parallelism, if cp_size is over 1: each sequence is cut into 2 * cp_size chunks, and x holds
  // chunks cp_rank and 2 * cp_size - 1 - cp_rank. cu_seqlens and cu_lengths count the tokens of all ranks.
  int32_t cp_size;
  int32_t cp_rank;
} ng_rope_options;

// y = x * cos(angles) + turn(x) * sin(angles) on the first r channels of each head, where turn() takes a pair
// (u, v) to (-v, u). The other channels are copied.
//
// x is wide [batch, length, heads, head size], and y has its shape and dtype. As a matrix, y has a row for
// each token and K = heads * head size. `angles` is wide [positions, r] or [positions, 1, 1, r], in radians,
// with r even and a row for each position. With `grouped` it is optional, and without it heads only move.
// `options` is optional.
ng_status ng_rope(const DLTensor* x, const DLTensor* angles, const ng_rope_options* options,
                  const ng_output* y, ng_stream stream);

// grad_y has the head order of y, and grad_x that of x.
ng_status ng_rope_backward(const DLTensor* grad_y, const DLTensor* angles, const ng_rope_options* options,
                           const ng_output* grad_x, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_ROPE_H_

// What Hopper's FP8 attention kernels share with their planner.
//
// A warpgroup owns 64 rows of the scores, and streams tiles of columns past them. FP8 tensor cores cannot
// transpose, so a pass before writes each tile to global memory as they read it: in every orientation that is
// needed, padded with zeros, and in one piece, which a single instruction then copies.
#pragma once

#include "core/divisor.h"
#include "ops/quantize/quantize_params.h"

namespace ng::fp8 {

// What a kernel computes. Its rows are queries, except for kKeysAndValues, which works on the transpose.
enum class Goal : uint8_t { kOut, kQueries, kKeysAndValues };

inline constexpr int kOwnedRows = 64;
inline constexpr int kGroupThreads = 128;
// Tiles are laid out so many rows at a time, and each sequence is padded to a multiple of them.
inline constexpr int kLaidRows = 128;
inline constexpr int kLayingThreads = 256;
// Tensor cores drop the low bits of FP8 products. After this many, a gradient's sums move to FP32.
inline constexpr int kCarriedColumns = 4096;

// Of the pairs (query, grad_out) and (key, value), a block owns one and streams the other. A tile holds some
// of the streamed pair's first member, its second, and their transposes, in that order.
struct Shape {
  Goal goal;
  int groups;   // Warpgroups that multiply. One more fetches.
  int columns;  // Of a tile.
  int stages;   // Tiles that shared memory holds.
  int key_width;
  int value_width;

  NG_PORTABLE constexpr bool is_backward() const { return goal != Goal::kOut; }
  NG_PORTABLE constexpr bool is_transposed() const { return goal == Goal::kKeysAndValues; }
  NG_PORTABLE constexpr int threads() const { return (groups + 1) * kGroupThreads; }

  // These count bytes for each row or column.
  NG_PORTABLE constexpr int own_width() const { return key_width + (is_backward() ? value_width : 0); }
  NG_PORTABLE constexpr int second_transpose() const { return own_width() + (is_backward() ? key_width : 0); }
  NG_PORTABLE constexpr int tile_width() const {
    return second_transpose() + (goal == Goal::kQueries ? 0 : value_width);
  }

  // The sums of a row of a gradient.
  NG_PORTABLE constexpr int sums() const { return key_width + (is_transposed() ? value_width : 0); }
  NG_PORTABLE constexpr int shared_bytes() const {
    constexpr int kBookkeeping = 2048;
    return groups * kOwnedRows * own_width() + stages * columns * (tile_width() + 8) + kBookkeeping;
  }
};

// Backward's two numbers for each of 16 queries, which lie in the order of place_in_run().
struct alignas(16) Statistics {
  float levels[16];  // A weight's code is 2^(its score in bits - level). +inf where a query sees no key.
  // The dot product of out and grad_out, in the units of their codes' product with value's.
  float deltas[16];
};

// The largest squared lengths of the rows of codes that meet in one sequence's key head.
struct Norms {
  float value;
  float grad_out;
};

// Beside an AttentionParams, whose query, key, value and grad_out are codes.
struct Params {
  const float* query_scale_inv;
  const float* key_scale_inv;
  const float* value_scale_inv;
  const float* grad_out_scale_inv;
  const float* out_scale_inv;  // In backward, if out is codes.
  WriterParams out_writer;     // In forward, if it is: the scale, and where to record that and amax.

  uint8_t* tiles;          // [streamed heads, padded_columns, tile_width()]
  int64_t padded_columns;  // Of all sequences.
  Statistics* statistics;  // [query heads, padded_queries / 16]
  int64_t padded_queries;
  Norms* norms;    // [sequences, key heads]
  float* carried;  // [blocks, sums(), rows of a block], if any row is long enough.

  // Jobs form a table of lanes by slots. A lane is a key head, and a sequence too unless they are packed. A
  // slot gives each warpgroup 64 rows of one of `fold` heads.
  Divisor fold;
  int lanes;
  int slots;
  int spare_slots;  // For each packed sequence, beyond its share by length.
  int section;      // So many lanes run through their slots together, and share the L2 cache.
  uint32_t* jobs_taken;
};

}  // namespace ng::fp8

#pragma once

#include "core/philox.h"

namespace ng {

// What a kernel sees of [batch, length, heads, head size], whose last axis is contiguous.
struct HeadsRef {
  MatrixRef first;  // The [length, head size] matrix of the first head of the first sequence.
  int64_t batch_stride;
  int64_t head_stride;

  // In elements from first.data.
  NG_PORTABLE int64_t offset(int64_t batch, int64_t head, int64_t row) const {
    return batch * batch_stride + head * head_stride + row * first.stride;
  }
};

// One Philox call serves a query and this many neighbouring keys.
inline constexpr int kKeysPerDraw = 8;

// A CUDA block has this many threads, and works on square tiles of scores with this side.
inline constexpr int kAttentionThreads = 128;
inline constexpr int kAttentionTile = 64;

struct AttentionParams {
  int64_t batch;
  int64_t query_heads;
  int64_t key_heads;
  int64_t group;  // Query heads to a key head.
  int64_t queries;
  int64_t keys;
  int64_t key_size;
  int64_t value_size;
  HeadsRef query;
  HeadsRef key;
  HeadsRef value;
  HeadsRef out;
  float* log_sum_exp;  // May be null in forward.
  float scale;
  bool causal;
  const int64_t* random_state;  // Null without dropout.
  DropRate rate;

  // Backward.
  HeadsRef grad_out;
  HeadsRef grad_query;
  HeadsRef grad_key;
  HeadsRef grad_value;
  float* delta;  // On the GPU, each query's dot product of out and grad_out, laid out like log_sum_exp.

  // A query's index in log_sum_exp.
  NG_PORTABLE int64_t row_of(int64_t sequence, int64_t head, int64_t position) const {
    return (sequence * query_heads + head) * queries + position;
  }

  // The mask, read both ways: a query sees the keys before keys_end(), and a key is seen by the queries from
  // first_query() on. Neither decreases.
  NG_PORTABLE int64_t keys_end(int64_t position) const {
    return causal && position < keys ? position + 1 : keys;
  }
  NG_PORTABLE int64_t first_query(int64_t position) const { return causal ? position : 0; }

  // For the query whose row_of() is `row`, and the run of keys that holds `position`.
  NG_PORTABLE RandomBits draws(int64_t row, int64_t position) const {
    return philox(random_state, row * ceil_div(keys, kKeysPerDraw) + position / kKeysPerDraw);
  }
  NG_PORTABLE bool keeps(uint32_t draw) const { return draw >= rate.threshold; }
};

}  // namespace ng

// Cuts attention among ranks into parts, each of which is one call of the ordinary kernels.
//
// A problem here has one rank's share of query, key and value. Its extents describe the whole sequences, and
// its bias and mask have the rank's queries and all keys. Under a window or ALiBi, queries and keys have the
// same extents.
#pragma once

#include <vector>

#include "ops/attention/attention.h"
#include "ops/context/share_params.h"

namespace ng::ops {

struct AttentionPart {
  Meeting meeting;
  // The rows of the two shares that its tensors have. Packed sequences take all, and the device cuts them.
  RowRange queries;
  RowRange keys;
  int64_t key_position;  // Of the first of those keys.
  Window window;         // In its own rows.
  bool is_shifted;       // Its diagonal is known only on the device.
  bool is_first;         // The parts that have this hold each query once.

  // Its views of [batch, length, ...], where `held` says which rows of a share a tensor has.
  Tensor of_queries(const Tensor& heads) const { return heads.slice(1, queries.first, queries.count()); }
  Tensor of_keys(const Tensor& heads, RowRange held) const {
    return heads.slice(1, keys.first - held.first, keys.count());
  }
  // And of a bias or a mask, which may be absent.
  Tensor of_scores(Tensor scores) const;
};

// Stands for a rank, where the keys of all have been gathered and put in order.
inline constexpr int64_t kAllRanks = -1;

// Those in which the queries of `rank` see keys of `source`. Any rank can work them out for any two.
std::vector<AttentionPart> parts_between(const Attention& problem, int64_t ranks, int64_t rank,
                                         int64_t source);
// The least range that has the keys of all of them.
RowRange keys_of(const std::vector<AttentionPart>& parts);

struct PlacedPart {
  Attention problem;
  Tensor skipped;  // For merge_attention().
};
// `key` and `value` have the rows `held`. Each part draws a dropout mask of its own.
PlacedPart place_part(Program& program, const Attention& problem, const AttentionPart& part,
                      const Tensor& key, const Tensor& value, RowRange held, bool finds_skipped);

// The problem with extents that say which of the rank's own rows are real.
Attention with_own_extents(Program& program, const Attention& problem, int64_t ranks, int64_t rank);

// A random state whose draws are independent of those of `state`, and of its other branches.
Tensor fork_random_state(Program& program, const Tensor& state, int64_t branch);

}  // namespace ng::ops

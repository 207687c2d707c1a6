// A route map says which rows of a permuted matrix each token goes to. It is contiguous int32, in one of
// Transformer Engine's two layouts, with -1 wherever there is no row:
//
//   listed  [tokens, 2 * experts + 1]  A token's rows from column 0, their experts from column `experts`, and
//                                      their number last.
//   slotted [slots * tokens]           The row of a token's j-th choice is at j * tokens + token.
//
// Rows are in order of expert, and then of token. Those from `capacity` on are dropped. Only kernels read
// masks, ids and sizes: the CPU raises on a bad value when the program runs, and a GPU drops what it
// concerns.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

inline constexpr int64_t kMostExperts = 1 << 20;

// The first two return what permute() takes as `routes`, which may be absent.

// Makes a listed map from `mask`, [tokens, experts] of bytes, int32 or int64, where any value but zero
// routes. `counts` is contiguous int32 [experts]: each expert's tokens, before any are dropped. Either output
// may be absent.
Tensor map_from_mask(Program& program, std::string_view op, const Tensor& mask, int64_t capacity,
                     const Tensor& map, const Tensor& counts);

// Makes a slotted map from `ids`, [tokens, slots] of int32 or int64, each from 0 to experts - 1.
Tensor map_from_ids(Program& program, std::string_view op, const Tensor& ids, int64_t experts,
                    int64_t capacity, const Tensor& map);

// Makes the map of one slot that cuts the tokens into chunks of `sizes`, and joins those in `order`. Both are
// int32 or int64 vectors.
void map_from_chunks(Program& program, std::string_view op, const Tensor& sizes, const Tensor& order,
                     const Tensor& map);

// On the CPU, raises what map_from_chunks would for `rows` tokens. Either tensor may be absent.
void check_chunks(Program& program, std::string_view op, const Tensor& sizes, const Tensor& order,
                  int64_t rows);

}  // namespace ng::ops

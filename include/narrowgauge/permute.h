// Moves tokens to their experts, and back.
#ifndef NARROWGAUGE_PERMUTE_H_
#define NARROWGAUGE_PERMUTE_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

// `row_id_map` says which rows of the permuted matrix each token goes to. Rows are in order of expert, and
// then of token, and those from `capacity` on are dropped. It is int32, with -1 wherever there is no row:
//
//   From a mask:   [tokens, 2 * experts + 1]. A token's rows from column 0, their experts from column
//                  `experts`, and their number last.
//   From ids:      [topk * tokens]. The row of a token's j-th choice is at j * tokens + token.
//   From chunks:   [tokens], as from one id each.
//
// The host reads no value from a GPU. An id, a size or an entry of a map that is out of range is an error on
// the CPU; a GPU drops the routes that it concerns.

// `routing_map` is [tokens, experts] of bool, uint8, int32 or int64. `counts` is int32 [experts]: each
// expert's tokens, before any are dropped. Both outputs are contiguous and optional.
ng_status ng_route_map_from_mask(const DLTensor* routing_map, int64_t capacity, const DLTensor* row_id_map,
                                 const DLTensor* counts, ng_stream stream);

// `routing_map` is [tokens, topk] of int32 or int64, each below `num_experts`. Zero stands for the limit,
// 2^20.
ng_status ng_route_map_from_ids(const DLTensor* routing_map, int64_t num_experts, int64_t capacity,
                                const DLTensor* row_id_map, ng_stream stream);

// Cuts the tokens into chunks of `split_sizes`, and joins those in the order `sorted_index`. Both are vectors
// of int32 or int64.
ng_status ng_route_map_from_chunks(const DLTensor* split_sizes, const DLTensor* sorted_index,
                                   const DLTensor* row_id_map, ng_stream stream);

// y[row] = x[token] and permuted_probs[row] = probs[token, column] for each route, and zero in other rows.
//
// x is [..., width] and y [rows, width], of any one dtype: codes and their scales move by a call each. The
// optional probabilities are wide or float64, with a column for each expert of a mask, or for each of a
// token's ids. With one column they may be a vector.
ng_status ng_permute(const DLTensor* x, const DLTensor* probs, const DLTensor* row_id_map, const DLTensor* y,
                     const DLTensor* permuted_probs, ng_stream stream);

// Each output is optional, and so is the gradient that only it needs. grad_y is wide.
ng_status ng_permute_backward(const DLTensor* grad_y, const DLTensor* grad_permuted_probs,
                              const DLTensor* row_id_map, const DLTensor* grad_x, const DLTensor* grad_probs,
                              ng_stream stream);

// y[token] = the sum over its routes of merging_probs[token, column] * x[row], in FP32. x is wide, and the
// optional `merging_probs` are as ng_permute's `probs`.
ng_status ng_unpermute(const DLTensor* x, const DLTensor* merging_probs, const DLTensor* row_id_map,
                       const DLTensor* y, ng_stream stream);

// Each output is optional. Only grad_merging_probs needs x.
ng_status ng_unpermute_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* merging_probs,
                                const DLTensor* row_id_map, const DLTensor* grad_x,
                                const DLTensor* grad_merging_probs, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_PERMUTE_H_

// Moves tokens to the rows that a route map gives them, and back. route_map.h describes the maps.
//
// Tokens are [..., width], and permuted rows [rows, width]. Probabilities and weights are real, with a column
// for each expert of a listed map or each slot of a slotted one; with one column they may be vectors. A row
// that no token goes to is zero. The CPU raises on an entry of the map that is out of range, and a GPU drops
// it.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// The number of tokens that these probabilities are for.
inline int64_t tokens_of(const Tensor& probs) { return probs.rank() == 1 ? probs.numel() : probs.rows(); }

// y[row] = x[token] and permuted_probs[row] = probs[token, column], for each route. x may have any dtype,
// since only its bits are moved. The probabilities are optional. So is `routes`, one int32 which promises
// that the map reaches exactly the rows before it, and saves the search for the others.
void permute(Program& program, std::string_view op, const Tensor& map, const Tensor& x, const Tensor& probs,
             const Tensor& y, const Tensor& permuted_probs, const Tensor& routes = {});

// The gradient of permute's `probs`, which is zero where there is no route. That of x is unpermute().
void unpermute_probs(Program& program, std::string_view op, const Tensor& map, const Tensor& permuted_probs,
                     const Tensor& probs);

// y[token] = the sum over its routes of weights[token, column] * x[row], in FP32 and in the map's order.
// Without weights they are one.
void unpermute(Program& program, std::string_view op, const Tensor& map, const Tensor& x,
               const Tensor& weights, const Tensor& y);

// Either gradient may be absent. Only `grad_weights` needs x.
void unpermute_backward(Program& program, std::string_view op, const Tensor& map, const Tensor& x,
                        const Tensor& weights, const Tensor& grad_y, const Tensor& grad_x,
                        const Tensor& grad_weights);

}  // namespace ng::ops

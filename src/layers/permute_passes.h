// The passes that move tokens to their experts and back.
#pragma once

#include "layers/pass.h"
#include "ops/quantize/block_params.h"

namespace ng::layers {

enum class Routing : uint8_t { kMask, kIds, kChunks };

struct Permutation {
  Routing routing;
  Tensor choices;  // The mask, the ids, or the chunks' sizes.
  Tensor order;    // Of the chunks.
  int64_t rows;    // Negative for one to each id, or to each row of the chunks.
};

// What a StoredMatrix of `cols` columns keeps beside its rowwise codes.
struct RowScales {
  Blocks blocks = Blocks::kNone;
  int64_t cols = 0;
  Tensor allocation;
};

// The results are the permuted x and, if given, probs. The map is a report. If x is codes, then they and
// their blocks' scales are reports too, after the map.
void plan_permute(Pass& pass, const Permutation& permutation, const Tensor& x, const Tensor& probs,
                  const RowScales& scales, bool is_codes);

// If `tokens` is negative, the map or the weights give their number.
void plan_unpermute(Pass& pass, const Tensor& map, const Tensor& x, const Tensor& weights, int64_t tokens);

// The result is each expert's number of tokens.
void plan_count_routes(Pass& pass, const Tensor& mask);

}  // namespace ng::layers

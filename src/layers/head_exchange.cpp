#include "layers/head_exchange.h"

#include <vector>

#include "ops/collective/collective.h"
#include "ops/copy/copy.h"

namespace ng::layers {
namespace {

// [ranks, batch, length, heads of each, head size]
Tensor by_rank(const Tensor& heads, int64_t ranks) {
  const Dims& shape = heads.shape;
  return heads.view({shape[0], shape[1], ranks, shape[2] / ranks, shape[3]})
      .transposed(0, 2)
      .transposed(1, 2);
}

Tensor own_heads(const Tensor& scores, const ops::Ranks& ranks) {
  const int64_t count = scores.size(1) / ranks.size;
  return scores.size(1) == 1 ? scores : scores.slice(1, ranks.rank * count, count);
}

struct Trade {
  Tensor received;
  ops::Transfer transfer;

  Trade(Program& program, const ops::Ranks& ranks, const Tensor& given)
      : received(program.temporary(given.dtype, given.shape)),
        transfer(program, ranks, ops::Collective::kAllToAll, ops::dense(program, given), received) {}

  Tensor finish(Program& program) {
    transfer.finish(program);
    return received;
  }
};

}  // namespace

void trade_for_heads(Program& program, const Context& context, std::span<Traded> tensors) {
  std::vector<Trade> trades;
  for (const Traded& tensor : tensors)
    trades.emplace_back(program, context.heads, by_rank(tensor.by_tokens, context.heads.size));
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i].by_heads =
        ops::join_shares(program, trades[i].finish(program), {context.keys.size, tensors[i].starts});
  }
}

void trade_for_tokens(Program& program, const Context& context, std::span<const Traded> tensors) {
  const int64_t ranks = context.heads.size;
  std::vector<Trade> trades;
  for (const Traded& tensor : tensors) {
    trades.emplace_back(
        program, context.heads,
        ops::split_shares(program, tensor.by_heads, ranks, {context.keys.size, tensor.starts}));
  }
  for (size_t i = 0; i < tensors.size(); ++i)
    ops::copy(program, trades[i].finish(program), by_rank(tensors[i].by_tokens, ranks));
}

Tensor scores_for_heads(Program& program, const Context& context, const Tensor& scores) {
  if (!scores) return scores;
  if (scores.size(2) == 1) return own_heads(scores, context.heads);
  Traded rows{scores.transposed(1, 2)};
  if (scores.size(1) != 1) {
    trade_for_heads(program, context, {&rows, 1});
    return rows.by_heads.transposed(1, 2);
  }
  const Dims shares{context.heads.size, scores.size(0), scores.size(2), 1, scores.size(3)};
  const Tensor gathered = ops::all_gather(program, context.heads, rows.by_tokens).view(shares);
  return ops::join_shares(program, gathered, {context.keys.size}).transposed(1, 2);
}

void scores_for_tokens(Program& program, const Context& context, const Tensor& by_heads,
                       const Tensor& by_tokens) {
  if (by_tokens.size(2) == 1) {
    ops::fill_zero(program, by_tokens);
    return ops::copy(program, by_heads, own_heads(by_tokens, context.heads));
  }
  const Traded rows{by_tokens.transposed(1, 2), by_heads.transposed(1, 2)};
  if (by_tokens.size(1) != 1) return trade_for_tokens(program, context, {&rows, 1});
  const Tensor terms = ops::split_shares(program, rows.by_heads, context.heads.size, {context.keys.size});
  ops::copy(program, ops::reduce_scatter(program, context.heads, terms).select(0, 0), rows.by_tokens);
}

}  // namespace ng::layers

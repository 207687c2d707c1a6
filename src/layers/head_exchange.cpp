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

}  // namespace ng::layers

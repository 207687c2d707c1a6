// out = dropout(softmax(scale * query * key^T + mask)) * value, and the logarithm of each softmax's sum.
//
// Algorithm: a block takes 64 queries through the keys that they see, and rescales its sums whenever a row's
//   maximum rises (Dao et al., FlashAttention, 2022). All arithmetic is FP32, and the result is rounded once.
// Traffic: nothing of the size of the scores leaves the block. Its operands come from the caches again for
//   each tile.
// Limits: contiguous rows. Each 128 columns of the value compute the scores anew. A query that sees no key
//   gives zeros. No atomics, so results repeat bit for bit.
#include "ops/attention/attention_tiles.cuh"

namespace ng {

template <class Tiles>
__global__ void __launch_bounds__(kAttentionThreads, Tiles::kBlocks)
    attention(const __grid_constant__ AttentionParams p) {
  using Rows = typename Tiles::Rows;
  __shared__ TileMemory memory;
  Tiles tiles(p, memory);
  const Place at = Tiles::place(p.query_heads, p.queries.rows, p.value_size, true);
  const int64_t key_head = at.head / p.group;
  const Rows query(p.query, at.batch, at.head, at.row, p.queries.rows, p.key_size);

  typename Tiles::Sums out{};
  Floats<kOwnRows> maximum;
  Floats<kOwnRows> sum{};  // Over this lane's keys.
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) maximum[i] = -kFloatMax;

  const int64_t keys = tiles.keys_end(at.row);
  for (int64_t first_key = 0; first_key < keys; first_key += kTile) {
    tiles.enter(at.batch, at.head, at.row, first_key);
    auto scores = tiles.dots(query, Rows(p.key, at.batch, key_head, first_key, keys, p.key_size));
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      float highest = maximum[i];
#pragma unroll
      for (int j = 0; j < kOwnCols; ++j) {
        scores[i][j] = tiles.sees(own_row(i), own_col(j)) ? scores[i][j] * p.scale : -float_of(kInfinityBits);
        highest = fmaxf(highest, scores[i][j]);
      }
      highest = warp_reduce<Max, kLanes>(highest);
      const float decay = fast_exp(maximum[i] - highest);
      maximum[i] = highest;
      sum[i] *= decay;
      Tiles::scale(out[i], decay);
#pragma unroll
      for (int j = 0; j < kOwnCols; ++j) {
        const float weight = fast_exp(scores[i][j] - highest);
        sum[i] += weight;
        tiles.weight(i, j) = tiles.drop(own_row(i), own_col(j), weight);
      }
    }
    tiles.accumulate(Rows(p.value, at.batch, key_head, first_key, keys, p.value_size), at.col, out);
  }

#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const float total = warp_reduce<Sum, kLanes>(sum[i]);
    Tiles::scale(out[i], total == 0 ? 0.0F : fast_reciprocal(total));
    if (p.log_sum_exp != nullptr && at.col == 0 && team_lane() == 0 && own_row(i) < query.count) {
      p.log_sum_exp[p.row_of(at.batch, at.head, at.row + own_row(i))] = maximum[i] + logf(total);
    }
  }
  Tiles::write(Rows(p.out, at.batch, at.head, at.row, p.queries.rows, p.value_size), at.col, out);
}

}  // namespace ng

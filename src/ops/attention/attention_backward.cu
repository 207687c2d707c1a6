// The gradients of attention. With P = exp(scale * query * key^T - log_sum_exp) where the mask allows it,
//
//   grad_value = dropout(P)^T * grad_out
//   dS         = scale * P . (dropout(grad_out * value^T) - delta),   delta = rowsum(out . grad_out)
//   grad_query = dS * key
//   grad_key   = dS^T * query
//
// Algorithm: each gradient has its own launch, whose blocks own rows of it and compute the tiles that those
//   need. That takes eight products where a single pass takes five, but has no atomics and no partial sums in
//   memory, so results repeat bit for bit. Traffic and limits: as in attention.cu.
#include "ops/attention/attention_tiles.cuh"

namespace ng {

// A warp for each query.
template <class T>
__global__ void __launch_bounds__(kAttentionThreads)
    attention_delta(const __grid_constant__ AttentionParams p) {
  const int64_t row = int64_t{blockIdx.x} * (kAttentionThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int64_t position = row % p.queries.rows;
  const int64_t head = row / p.queries.rows % p.query_heads;
  const int64_t batch = row / p.queries.rows / p.query_heads;
  if (batch >= p.sequences) return;
  const int64_t out = p.out.offset(batch, head, position);
  const int64_t grad_out = p.grad_out.offset(batch, head, position);
  float sum = 0;
  for (int64_t col = threadIdx.x % kWarpSize; col < p.value_size; col += kWarpSize) {
    sum = fmaf(load_one<T>(p.out.first.data, out + col), load_one<T>(p.grad_out.first.data, grad_out + col),
               sum);
  }
  sum = warp_reduce<Sum>(sum);
  if (threadIdx.x % kWarpSize == 0) p.delta[row] = sum;
}

enum class Of { kQuery, kKey, kValue };

// Adds one tile's share to a block's part of a gradient. The tile's rows are queries for the query's
// gradient, and keys for the others.
template <Of kOf, class Tiles>
__device__ void add_tile(const AttentionParams& p, Tiles& tiles, const Place& at, int64_t head,
                         int64_t key_head, int64_t first_query, int64_t first_key,
                         typename Tiles::Sums& gradient) {
  using Rows = typename Tiles::Rows;
  constexpr bool kByQuery = kOf == Of::kQuery;
  const Rows query(p.query, at.batch, head, first_query, p.queries.rows, p.key_size);
  const Rows grad_out(p.grad_out, at.batch, head, first_query, p.queries.rows, p.value_size);
  const Rows key(p.key, at.batch, key_head, first_key, p.keys.rows, p.key_size);
  const Rows value(p.value, at.batch, key_head, first_key, p.keys.rows, p.value_size);

  // Calls visit(weight, dot product, query, key) on the thread's elements of by_query * by_key^T.
  const auto for_dots = [&](const Rows& by_query, const Rows& by_key, auto visit) {
    auto dots = kByQuery ? tiles.dots(by_query, by_key) : tiles.dots(by_key, by_query);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnCols; ++j) {
        visit(tiles.weight(i, j), dots[i][j], kByQuery ? own_row(i) : own_col(j),
              kByQuery ? own_col(j) : own_row(i));
      }
    }
  };

  // Like the mask, these are written after the barriers of accumulate() and read after those of dots().
  __shared__ float log_sum_exp[kTile];
  __shared__ float delta[kTile];
  if (threadIdx.x < kTile) {
    const bool exists = threadIdx.x < query.count;
    const int64_t row = p.row_of(at.batch, head, first_query + threadIdx.x);
    log_sum_exp[threadIdx.x] = exists ? p.log_sum_exp[row] : 0.0F;
    if constexpr (kOf != Of::kValue) delta[threadIdx.x] = exists ? p.delta[row] : 0.0F;
  }
  tiles.enter(at.batch, head, first_query, first_key);

  for_dots(query, key, [&](float& weight, float score, int q, int k) {
    const float probability = tiles.sees(q, k) ? fast_exp(score * p.scale - log_sum_exp[q]) : 0.0F;
    weight = kOf == Of::kValue ? tiles.drop(q, k, probability) : probability;
  });
  if constexpr (kOf != Of::kValue) {
    for_dots(grad_out, value, [&](float& weight, float grad, int q, int k) {
      weight *= (tiles.drop(q, k, grad) - delta[q]) * p.scale;
    });
  }
  tiles.accumulate(kByQuery ? key : kOf == Of::kKey ? query : grad_out, at.col, gradient);
}

template <Of kOf, class Tiles>
__global__ void __launch_bounds__(kAttentionThreads, Tiles::kBlocks)
    attention_gradient(const __grid_constant__ AttentionParams p) {
  using Rows = typename Tiles::Rows;
  __shared__ TileMemory memory;
  Tiles tiles(p, memory);
  typename Tiles::Sums gradient{};
  if constexpr (kOf == Of::kQuery) {
    const Place at = Tiles::place(p.query_heads, p.queries.rows, p.key_size, true);
    const int64_t key_head = at.head / p.group;
    for (int64_t first_key = 0; first_key < tiles.keys_end(at.row); first_key += kTile) {
      add_tile<kOf>(p, tiles, at, at.head, key_head, at.row, first_key, gradient);
    }
    Tiles::write(Rows(p.grad_query, at.batch, at.head, at.row, p.queries.rows, p.key_size), at.col, gradient);
  } else {
    const int64_t size = kOf == Of::kKey ? p.key_size : p.value_size;
    const Place at = Tiles::place(p.key_heads, p.keys.rows, size, false);
    for (int64_t head = at.head * p.group; head < (at.head + 1) * p.group; ++head) {
      for (int64_t first_query = at.row > p.right ? at.row - p.right : 0; first_query < p.queries.rows;
           first_query += kTile) {
        add_tile<kOf>(p, tiles, at, head, at.head, first_query, at.row, gradient);
      }
    }
    const HeadsRef& result = kOf == Of::kKey ? p.grad_key : p.grad_value;
    Tiles::write(Rows(result, at.batch, at.head, at.row, p.keys.rows, size), at.col, gradient);
  }
}

}  // namespace ng

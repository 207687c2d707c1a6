// The gradient of attention's bias, summed over the axes along which the bias is broadcast.
//
// Algorithm: for a bias with an entry for each query and key, a block owns a tile of it, and recomputes that
//   tile's gradient for each sequence and head that shares it. For any other, attention_backward() has left
//   the sum of each row, and a warp adds those that share an entry.
// Traffic: each entry is written once, and there is no workspace of the size of the scores.
// Limits: runs after the gradient of the queries. The order is fixed, so results repeat bit for bit.
#include "ops/attention/attention_products.cuh"
#include "ops/attention/attention_softmax.cuh"

namespace ng::tiled {

// The indices that entry `index` serves along an axis with so many `entries`, of `all` that there are.
__device__ inline Range sharing(int index, int entries, int64_t all) {
  return entries == 1 ? Range{0, static_cast<int>(all)} : Range{index, index + 1};
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kLeastBlocks)
    bias_gradient(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule s,
                  BiasShape shape) {
  const uint32_t across = Range{0, shape.keys}.tiles(C::kColumns);
  const uint32_t down = Range{0, shape.queries}.tiles(C::kRows);
  const int first_key = blockIdx.x % across * C::kColumns;
  const int first_query = blockIdx.x / across % down * C::kRows;
  const int own_head = blockIdx.x / across / down % shape.heads;
  const int own_sequence = blockIdx.x / across / down / shape.heads;
  const Range sequences = sharing(own_sequence, shape.sequences, p.sequences);
  const Range heads = sharing(own_head, shape.heads, p.query_heads);

  const int key_size = static_cast<int>(p.key_size);
  const int value_size = static_cast<int>(p.value_size);
  const Tile<C, C::kRows, C::kKeyWidth> queries{shared_memory()};
  const Tile<C, C::kRows, C::kValueWidth> grad_out{queries.data + queries.kBytes};
  const Tile<C, C::kColumns, C::kKeyWidth> keys{grad_out.data + grad_out.kBytes};
  const Tile<C, C::kColumns, C::kValueWidth> values{keys.data + keys.kBytes};

  Scores<C> total{};
#pragma unroll 1
  for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
    // Spans need not start with the bias, so the tile's positions can be negative.
    const Band band(p, sequence, false);
    const int top = first_query - static_cast<int>(p.queries.scores_origin(band.rows));
    const int first = first_key - static_cast<int>(p.keys.scores_origin(band.columns));
    const Range own{max(top, 0), min(top + C::kRows, band.rows.length)};
    const Range seen = band.seen_by(own.begin, own.end - 1);
    const int end = min(first + C::kColumns, seen.end);
    if (own.size() <= 0 || end <= max(first, seen.begin)) continue;
    const Columns<C> columns(p, s, p.keys, band.columns, sequence, {max(first, 0), end});

#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
      const OwnRows<C> rows{p.queries, band.rows, sequence, head, top, Divisor::of(1)};
      const Scorer<C> scorer(p, band, rows, columns);
      const int key_head = head / static_cast<int>(p.group);
      __syncthreads();
      rows.fill(queries, p.query, 0, key_size);
      rows.fill(grad_out, p.grad_out, 0, value_size);
      columns.fill(keys, p.key, key_head, first, 0, key_size);
      columns.fill(values, p.value, key_head, first, 0, value_size);
      commit_copies();
      RowStatistics statistics[C::kOwnRows];
      bool real[C::kOwnRows];
#pragma unroll
      for (int i = 0; i < C::kOwnRows; ++i) {
        const Line line = rows.line(C::own_row(i));
        statistics[i] = s.statistics[p.row_of(sequence, head, band.rows.first + line.position)];
        real[i] = line.inside && !rows.is_hole(line);
      }

      await_tiles<C, 0>();
      Scores<C> weights;
      Scores<C> gradient;
      dots(weights, queries, keys);
      dots(gradient, grad_out, values);
      finish(weights, gradient);
      add_other_slices(weights, rows, p.query, columns, p.key, key_head, first, key_size, 0, C::kKeyWidth);
      add_other_slices(gradient, rows, p.grad_out, columns, p.value, key_head, first, value_size, 0,
                       C::kValueWidth);
      scorer.apply(weights, first);
      weights.for_each([&](float& x, int i, int) { x = Levels<C>::weight(p, x, statistics[i].level); });
      differentiate(p, scorer, first, 0, weights, gradient, [&](int i, int) { return statistics[i].delta; });
      gradient.for_each([&](float& x, int i, int j) { total(i, j) += real[i] ? x : 0.0F; });
    }
  }

  total.for_each([&](float& x, int i, int j) {
    const int query = first_query + C::own_row(i);
    const int key = first_key + own_column(j);
    if (query >= shape.queries || key >= shape.keys) return;
    store_one<typename C::Bias>(p.grad_bias.data, p.grad_bias.offset(own_sequence, own_head, query, key),
                                x * p.bias_scale);
  });
}

// The sums are those of keys if the bias has an entry for each, and otherwise those of queries.
template <class Bias>
__global__ void __launch_bounds__(kSumThreads)
    add_bias_sums(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule s,
                  BiasShape shape) {
  const bool of_keys = shape.keys != 1;
  const Side& side = of_keys ? p.keys : p.queries;
  const int entries = of_keys ? shape.keys : shape.queries;
  const int64_t index = int64_t{blockIdx.x} * (kSumThreads / kWarpSize) + warp();
  const int entry = static_cast<int>(index % entries);
  const int own_head = static_cast<int>(index / entries % shape.heads);
  const int own_sequence = static_cast<int>(index / entries / shape.heads);
  if (own_sequence >= shape.sequences) return;
  const Range sequences = sharing(own_sequence, shape.sequences, p.sequences);
  const Range heads = sharing(own_head, shape.heads, p.query_heads);

  // Lanes take turns along the positions if the entry serves them all, and otherwise along the heads.
  const int position_lanes = entries == 1 ? kWarpSize : 1;
  float sum = 0;
  for (int64_t n = lane() / position_lanes; n < int64_t{sequences.size()} * heads.size();
       n += kWarpSize / position_lanes) {
    const int sequence = sequences.begin + static_cast<int>(n / heads.size());
    const int head = heads.begin + static_cast<int>(n % heads.size());
    const Span span = side.span(sequence);
    const Range positions = sharing(entry - static_cast<int>(side.scores_origin(span)), entries, span.length);
    float of_head = 0;
    for (int position = max(positions.begin, 0) + lane() % position_lanes;
         position < min(positions.end, span.length); position += position_lanes) {
      of_head += s.bias_sums[sum_index(p, side, sequence, head, span.first + position)];
    }
    sum += of_head;
  }
  sum = warp_reduce<Sum>(sum);
  if (lane() != 0) return;
  store_one<Bias>(p.grad_bias.data,
                  p.grad_bias.offset(own_sequence, own_head, of_keys ? 0 : entry, of_keys ? entry : 0),
                  sum * p.bias_scale);
}

}  // namespace ng::tiled

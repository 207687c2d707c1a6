// The gradients of attention's queries, keys and values.
//
// Algorithm: weights are recomputed from the log-sum-exp. For the queries, a block owns a tile of them and
//   streams the keys. For keys and values it works on the transpose: it owns a tile of keys, and streams the
//   queries of every head in the group. That takes seven products where atomic sums would take five, and in
//   return results repeat bit for bit.
// Traffic: nothing of the size of the scores leaves the registers.
// Limits: contiguous rows. The kernel of the queries runs first, as it leaves their RowStatistics. Weights
//   and the gradients of scores are rounded to the inputs' type.
#include "ops/attention/attention_products.cuh"
#include "ops/attention/attention_softmax.cuh"

namespace ng::tiled {

// Those of a row of the block's tile. The whole warp must call.
template <class C>
__device__ RowStatistics measure(const AttentionParams& p, const Schedule& s, const OwnRows<C>& rows, int row,
                                 bool reports) {
  const Line line = rows.line(row);
  const int64_t index = p.row_of(rows.sequence, line.head, rows.span.first + line.position);
  const float level = Levels<C>::of_score(p.log_sum_exp[index]);
  const int size = static_cast<int>(p.value_size);
  float delta = 0;
  int first = 0;
  do {
#pragma unroll(C::has(kAligned) ? C::kValueWidth : 1)
    for (int step = 0; step < C::kValueWidth; step += kQuad * C::kChunk) {
      const int col = first + step + quad_lane() * C::kChunk;
      const auto out = unpack(rows.row(p.out, row).chunk(col, size));
      const auto grad_out = unpack(rows.row(p.grad_out, row).chunk(col, size));
#pragma unroll
      for (int k = 0; k < C::kChunk; ++k) delta = fmaf(out[k], grad_out[k], delta);
    }
  } while (C::has(kSliced) && (first += C::kValueWidth) < size);
  // The log-sum-exp of a query that sees no key can be anything, and its weights must come out as zeros.
  const RowStatistics result{level > -infinity() ? level : infinity(), warp_reduce<Sum, kQuad>(delta)};
  if (reports && line.inside) s.statistics[index] = result;
  return result;
}

// kGradients is kOfQuery, or one or both of kOfKey and kOfValue. Of the pairs (query, grad_out) and
// (key, value), the block owns one and streams the other. Their first members give the scores, and their
// second ones the gradient of the weights.
template <class C, uint32_t kGradients>
__global__ void __launch_bounds__(C::kThreads, C::kLeastBlocks)
    attention_backward(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule s) {
  constexpr bool kTransposed = kGradients != kOfQuery;
  constexpr bool kOfFirst = kGradients != kOfValue;
  constexpr bool kOfSecond = (kGradients & kOfValue) != 0;
  const Work<C, kTransposed> work(p, s);
  if (!work.exists) return;
  const HeadsRef& own_first = kTransposed ? p.key : p.query;
  const HeadsRef& own_second = kTransposed ? p.value : p.grad_out;
  const HeadsRef& other_first = kTransposed ? p.query : p.key;
  const HeadsRef& other_second = kTransposed ? p.grad_out : p.value;
  const int key_size = static_cast<int>(p.key_size);
  const int value_size = static_cast<int>(p.value_size);
  const int key_col = work.slice * C::kKeyWidth;
  const int value_col = work.slice * C::kValueWidth;
  const int group = static_cast<int>(p.group);
  const bool reports = quad_lane() == 0 && work.slice == 0;

  using Firsts = Tile<C, C::kColumns, C::kKeyWidth>;
  using Seconds = Tile<C, C::kColumns, C::kValueWidth>;
  const Tile<C, C::kRows, C::kKeyWidth> own_firsts{shared_memory()};
  const Tile<C, C::kRows, C::kValueWidth> own_seconds{own_firsts.data + own_firsts.kBytes};
  const auto firsts = [&](int stage) {
    return Firsts{own_seconds.data + own_seconds.kBytes + stage * (Firsts::kBytes + Seconds::kBytes)};
  };
  const auto seconds = [&](int stage) { return Seconds{firsts(stage).data + Firsts::kBytes}; };
  // All the levels of a stage, and then its deltas.
  const auto streamed_statistics = [&](int stage) {
    return reinterpret_cast<float*>(firsts(C::kStages).data) + stage * 2 * C::kColumns;
  };

  const Band band(p, work.sequence, kTransposed);
  const OwnRows<C, kTransposed> rows{
      kTransposed ? p.keys : p.queries, band.rows, work.sequence, work.head, work.first_row, s.fold};
  rows.fill(own_firsts, own_first, key_col, key_size);
  if constexpr (kOfFirst) rows.fill(own_seconds, own_second, value_col, value_size);
  const Columns<C> columns(p, s, kTransposed ? p.queries : p.keys, band.columns, work.sequence,
                           band.seen_by(rows.line(0).position, rows.line(C::kRows - 1).position));
  const Scorer<C, kTransposed> scorer(p, band, rows, columns);
  RowStatistics own_statistics[C::kOwnRows];
  if constexpr (!kTransposed) {
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) own_statistics[i] = measure(p, s, rows, C::own_row(i), reports);
  }

  // A streamed tile. advance() says whether it was the last of its head.
  struct Place {
    int head;
    int first;

    __device__ bool advance(Range range) {
      first += C::kColumns;
      if (first < range.end) return false;
      if constexpr (kTransposed) *this = {head + 1, range.begin};
      return true;
    }
  };
  Place next{kTransposed ? work.head * group : work.head / group, columns.range.begin};
  Place at = next;
  const auto fill = [&](int stage) {
    columns.fill(firsts(stage), other_first, next.head, next.first, key_col, key_size);
    columns.fill(seconds(stage), other_second, next.head, next.first, value_col, value_size);
    static_assert(2 * C::kColumns <= C::kThreads);
    if (kTransposed && threadIdx.x < 2 * C::kColumns) {
      const int position = next.first + threadIdx.x % C::kColumns;
      const RowStatistics& of =
          s.statistics[p.row_of(work.sequence, next.head, band.columns.first + position)];
      copy_async<sizeof(float)>(streamed_statistics(stage) + threadIdx.x,
                                &of.level + threadIdx.x / C::kColumns, columns.is_real(position));
    }
    next.advance(columns.range);
  };

  Fragment<C, C::kKeyWidth> first_sums{};
  Fragment<C, C::kValueWidth> second_sums{};
  Floats<C::kOwnRows> bias_sums{};
  const int steps = columns.range.tiles(C::kColumns) * (kTransposed ? group : 1);
  stream_tiles<C>(steps, fill, [&](int, int stage, auto refill) {
    const auto statistics = [&](int i, int j) {
      if constexpr (!kTransposed) return own_statistics[i];
      const float* pairs = streamed_statistics(stage) + own_column(j - j % 2);
      return RowStatistics{unpack(load<float, 2>(pairs, 0))[j % 2],
                           unpack(load<float, 2>(pairs, C::kColumns))[j % 2]};
    };

    Scores<C> weights;
    Scores<C> gradient;
    overlap<C>(
        [&] {
          dots(weights, own_firsts, firsts(stage));
          if constexpr (kOfFirst) dots(gradient, own_seconds, seconds(stage));
        },
        refill);
    finish<kOfFirst ? 1 : 0>(weights);
    add_other_slices(weights, rows, own_first, columns, other_first, at.head, at.first, key_size, key_col,
                     C::kKeyWidth);
    scorer.apply(weights, at.first, at.head);
    weights.for_each([&](float& x, int i, int j) { x = Levels<C>::weight(p, x, statistics(i, j).level); });

    if constexpr (kOfFirst) {
      finish(gradient);
      add_other_slices(gradient, rows, own_second, columns, other_second, at.head, at.first, value_size,
                       value_col, C::kValueWidth);
    } else {
      gradient = {};
    }
    differentiate(p, scorer, at.first, at.head, weights, gradient,
                  [&](int i, int j) { return statistics(i, j).delta; });
    if constexpr (C::has(kBiasSums)) gradient.for_each([&](float& x, int i, int) { bias_sums[i] += x; });
    if constexpr (kOfSecond) accumulate(second_sums, Weights<C>(weights), seconds(stage));
    if constexpr (kOfFirst) accumulate(first_sums, Weights<C>(gradient), firsts(stage));
    if constexpr (kOfSecond) finish(second_sums);
    if constexpr (kOfFirst) finish(first_sums);

    const int head = at.head;
    if (at.advance(columns.range) && C::has(kBiasSums)) {
#pragma unroll
      for (int i = 0; i < C::kOwnRows; ++i) {
        const Line line = rows.line(C::own_row(i));
        const float sum = warp_reduce<Sum, kQuad>(bias_sums[i]);
        if (!reports || !line.inside || rows.is_hole(line)) continue;
        const int row = band.rows.first + line.position;
        s.bias_sums[sum_index(p, rows.side, work.sequence, kTransposed ? head : line.head, row)] = sum;
      }
      bias_sums = {};
    }
  });

#pragma unroll
  for (int i = 0; i < C::kOwnRows; ++i) {
    const int row = C::own_row(i);
    const float real = rows.is_hole(rows.line(row)) ? 0.0F : 1.0F;
    if constexpr (kOfFirst) {
      rows.row(kTransposed ? p.grad_key : p.grad_query, row)
          .write(first_sums, i, real * p.scale, key_col, key_size);
    }
    if constexpr (kOfSecond) {
      const float factor = C::has(kDropout) ? real * p.rate.keep_scale : real;
      rows.row(p.grad_value, row).write(second_sums, i, factor, value_col, value_size);
    }
  }
}

}  // namespace ng::tiled

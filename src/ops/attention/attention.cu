// out = dropout(softmax(scores)) * value, for training and for decoding.
//
// Algorithm: a block keeps a tile of queries in shared memory, and streams past it the keys and values that
//   they see (Dao, FlashAttention-2, 2023). The query heads of a group are rows of one tile. With few
//   queries, several blocks each take a part of the keys, and attention_merge.cu adds their sums.
// Traffic: nothing of the size of the scores leaves the registers. Decoding reads each key and value once.
// Limits: contiguous rows. Weights are rounded to the inputs' type. No atomics, so results repeat bit for
//   bit.
#include "ops/attention/attention_products.cuh"
#include "ops/attention/attention_softmax.cuh"

namespace ng::tiled {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kLeastBlocks)
    attention(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule s) {
  const Work<C> work(p, s);
  if (!work.exists) return;
  const int key_size = static_cast<int>(p.key_size);
  const int value_size = static_cast<int>(p.value_size);
  const int key_head = work.head / static_cast<int>(p.group);
  const int first_col = work.slice * C::kValueWidth;

  using Keys = Tile<C, C::kColumns, C::kKeyWidth>;
  using Values = Tile<C, C::kColumns, C::kValueWidth>;
  const Tile<C, C::kRows, C::kKeyWidth> queries{shared_memory()};
  const auto keys = [&](int stage) {
    return Keys{queries.data + queries.kBytes + stage * (Keys::kBytes + Values::kBytes)};
  };
  const auto values = [&](int stage) { return Values{keys(stage).data + Keys::kBytes}; };

  const Band band(p, work.sequence, false);
  const OwnRows<C> rows{p.queries, band.rows, work.sequence, work.head, work.first_row, s.fold};
  Columns<C> columns(p, s, p.keys, band.columns, work.sequence,
                     work.share_of(band.seen_by(rows.line(0).position, rows.line(C::kRows - 1).position)));
  rows.fill(queries, p.query, 0, key_size);
  const Scorer<C> scorer(p, band, rows, columns);

  Softmax<C> softmax(p);
  Fragment<C, C::kValueWidth> sums{};
  int next = columns.range.begin;
  const auto fill = [&](int stage) {
    columns.fill(keys(stage), p.key, key_head, next, 0, key_size);
    columns.fill(values(stage), p.value, key_head, next, first_col, value_size);
    columns.look_ahead(next += C::kColumns);
  };
  stream_tiles<C>(columns.range.tiles(C::kColumns), fill, [&](int step, int stage, auto refill) {
    const int first = columns.range.begin + step * C::kColumns;
    Scores<C> scores;
    overlap<C>([&] { dots(scores, queries, keys(stage)); }, refill);
    finish(scores);
    add_other_slices(scores, rows, p.query, columns, p.key, key_head, first, key_size, 0, C::kKeyWidth);
    scorer.apply(scores, first);
    softmax.follow(scores,
                   [&](const auto& decay) { sums.for_each([&](float& x, int i, int) { x *= decay[i]; }); });
    softmax.weigh(scores);
    if constexpr (C::has(kDropout)) {
      scorer.for_dropout(first, 0, [&](int i, int j, bool kept) { scores(i, j) = kept ? scores(i, j) : 0; });
    }
    accumulate(sums, Weights<C>(scores), values(stage));
    finish(sums);
  });

  const bool reports = quad_lane() == 0 && work.slice == 0;
  const bool whole = !C::has(kSplit) || __all_sync(kWholeWarp, work.parts == 1);
#pragma unroll
  for (int i = 0; i < C::kOwnRows; ++i) {
    const int row = C::own_row(i);
    const Line line = rows.line(row);
    const RowTotals totals = softmax.totals(i);
    const int at = rows.span.first + line.position;
    float* partial = s.partials + (int64_t{work.cell} * s.partial_rows + row) * s.partial_width;
    if (C::has(kSplit) && work.part == 0 && reports && line.inside) {
      s.parts[p.row_of(work.sequence, line.head, at)] = {partial - s.partials, work.parts};
    }
    if (whole) {
      const float factor = conclude(p, work.sequence, line.head, at, rows.is_hole(line) ? no_keys() : totals,
                                    reports && line.inside);
      rows.row(p.out, row).write(sums, i, factor, first_col, value_size);
      continue;
    }
    if (reports && line.inside) *reinterpret_cast<RowTotals*>(partial) = totals;
    const int start = kTotalsWidth + first_col + own_column(0);
    const int count = line.inside ? s.partial_width - start : 0;
#pragma unroll
    for (int j = 0; j < sums.kOwnColumns; j += 2) {
      store_if(column_step(j) < count, partial + start + column_step(j), bits_of(sums(i, j)),
               bits_of(sums(i, j + 1)));
    }
  }
}

}  // namespace ng::tiled

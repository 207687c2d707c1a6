// out = dropout(softmax(scores)) * value, for training and for decoding.
//
// Algorithm: a block keeps a tile of queries in shared memory, and streams past it the keys and values that
//   they see (Dao, FlashAttention-2, 2023). The query heads of a group are rows of one tile. With few
//   queries, several blocks each take a part of the keys, and a second kernel merges their sums in order.
// Traffic: nothing of the size of the scores leaves the registers. Decoding reads each key and value once.
// Limits: contiguous rows. Weights are rounded to the inputs' type. No atomics, so results repeat bit for
// bit.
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
    if constexpr (C::has(kSliced)) {
      add_far_dots<C>(
          scores, [&](int row) { return rows.row(p.query, row); },
          [&](int column) { return columns.row(p.key, key_head, first + column); }, key_size, 0,
          C::kKeyWidth);
    }
    scorer.apply(scores, first);
    softmax.weigh(scores, sums);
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
    if (whole) {
      rows.row(p.out, row).write(sums, i, conclude(p, rows, line, totals, reports), first_col, value_size);
      continue;
    }
    float* partial = work.partial(s, work.part, row);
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

// Runs on the grid of attention(). The blocks of a tile's parts deal its rows to their warps.
template <class C>
__global__ void __launch_bounds__(kMergeThreads)
    merge_parts(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule s) {
  constexpr int kWarps = kMergeThreads / kWarpSize;
  constexpr int kRun = 4;
  constexpr int kBatch = 8;  // Parts whose loads are in flight together.
  const Work<C> work(p, s);
  if (!work.exists || work.parts == 1) return;
  const OwnRows<C> rows{p.queries, p.queries.span(work.sequence), work.sequence, work.head, work.first_row,
                        s.fold};
  const int size = static_cast<int>(p.value_size);
  const int first_col = work.slice * C::kValueWidth;
  const int end_col = min(first_col + C::kValueWidth, max(size, 1));

  for (int row = warp() * work.parts + work.part; row < s.partial_rows; row += kWarps * work.parts) {
    if (!rows.line(row).inside) return;
#pragma unroll 1
    for (int col = first_col + kRun * lane(); col < end_col; col += kRun * kWarpSize) {
      RowTotals totals{-infinity(), 0, -infinity()};
      Floats<kRun> sums{};
#pragma unroll 1
      for (int first = 0; first < work.parts; first += kBatch) {
        RowTotals headers[kBatch];
        Packed<float, kRun> terms[kBatch];
#pragma unroll
        for (int n = 0; n < kBatch; ++n) {
          const float* partial = work.partial(s, min(first + n, work.parts - 1), row);
          headers[n] = *reinterpret_cast<const RowTotals*>(partial);
          terms[n] = load<float, kRun>(partial, kTotalsWidth + col);
        }
#pragma unroll
        for (int n = 0; n < kBatch; ++n) {
          if (first + n >= work.parts) break;
          const Floats<2> factors = merge(totals, headers[n]);
#pragma unroll
          for (int k = 0; k < kRun; ++k) sums[k] = sums[k] * factors[0] + unpack(terms[n])[k] * factors[1];
        }
      }
      const float factor = conclude(p, rows, rows.line(row), totals, col == 0);
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        if (col + k >= size) break;
        store_one<typename C::Element>(rows.row(p.out, row).data, col + k,
                                       factor == 0 ? 0 : sums[k] * factor);
      }
    }
  }
}

}  // namespace ng::tiled

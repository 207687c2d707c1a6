// From a tile of dot products to scores: scale, bias, ALiBi and masks. And which of them dropout keeps.
#pragma once

#include "ops/attention/attention_schedule.cuh"

namespace ng::tiled {

// Bit k says whether dropout keeps key `first` + k, of up to 32, for the query whose row_of() is `row`.
__device__ inline uint32_t kept_keys(const AttentionParams& p, int64_t row, int first, int count) {
  const int aligned = first & -kKeysPerDraw;
  uint64_t kept = 0;
#pragma unroll 1
  for (int key = aligned; key < first + count; key += kKeysPerDraw) {
    const RandomBits draws = p.draws(row, key);
    uint32_t byte = 0;
#pragma unroll
    for (int k = 0; k < kKeysPerDraw; ++k) byte |= uint32_t{p.keeps(draws.half(k))} << k;
    kept |= uint64_t{byte} << (key - aligned);
  }
  return static_cast<uint32_t>(kept >> (first - aligned));
}

// The kBytes at an address that is aligned to as many.
template <int kBytes>
__device__ uint64_t load_bits(const void* address) {
  if constexpr (kBytes == 1) return *static_cast<const uint8_t*>(address);
  if constexpr (kBytes == 2) return *static_cast<const uint16_t*>(address);
  if constexpr (kBytes == 4) return *static_cast<const uint32_t*>(address);
  if constexpr (kBytes == 8) return *static_cast<const uint64_t*>(address);
}

template <class C, bool kTransposed = false>
class Scorer {
  static constexpr int kOwnColumns = Scores<C>::kOwnColumns;

 public:
  __device__ Scorer(const AttentionParams& p, const Band& band, const OwnRows<C, kTransposed>& rows,
                    const Columns<C>& columns)
      : p_(p), band_(band), rows_(rows), columns_(columns) {
    interior_ = band.seen_by(rows.line(C::kRows - 1).position, rows.line(0).position);
    interior_.end = columns.has_holes() ? 0 : min(interior_.end, columns.range.end);
  }

  // For the tile from column `first` on. A score that is masked becomes -inf. `head` is the query head of a
  // transposed tile; the rows of others have their own.
  __device__ void apply(Scores<C>& scores, int first, int head = 0) const {
    if constexpr (C::has(kAdjusted)) {
      scores.for_each([&](float& x, int, int) { x *= p_.scale; });
      if (p_.slopes != nullptr) add_alibi(scores, first, head);
    }
    if constexpr (kPresent<typename C::Bias>) {
      look_up<typename C::Bias>(p_.bias, scores, first, head, [&](float& x, uint32_t bias) {
        x = fmaf(unpack_element<typename C::Bias>(bias, 0), p_.bias_scale, x);
      });
    }
    if constexpr (C::has(kHidden)) {
      look_up<uint8_t>(p_.hidden, scores, first, head,
                       [](float& x, uint32_t hidden) { x = hidden % 256 != 0 ? -infinity() : x; });
    }
    if (first < interior_.begin || first + C::kColumns > interior_.end) mask(scores, first);
  }

  // Calls visit(i, j, kept) for the elements of that tile. A Philox call serves several lanes, so each makes
  // a share of the calls and they trade the bits.
  template <class Visit>
  __device__ void for_dropout(int first, int head, Visit visit) const {
    static_assert(C::kColumns <= 64);
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      if constexpr (kTransposed) {
        // A lane draws for the strip's keys, and one query or two neighbours.
        constexpr int kQueries = C::kColumns > kWarpSize ? 2 : 1;
        const int64_t row = p_.row_of(rows_.sequence, head, band_.columns.first + first + kQueries * lane());
        uint32_t own = 0;
#pragma unroll 1
        for (int n = 0; n < kQueries; ++n) {
          own |= kept_keys(p_, row + n, rows_.first + C::strip_row(strip), kStripRows) << n * kStripRows;
        }
#pragma unroll
        for (int j = 0; j < kOwnColumns; j += kQueries) {
          const uint32_t kept = __shfl_sync(kWholeWarp, own, own_column(j) / kQueries) >> lane() / kQuad;
#pragma unroll
          for (int n = 0; n < 2 * kQueries; ++n)
            visit(2 * strip + n % 2, j + n / 2, (kept >> 8 * n & 1) != 0);
        }
      } else {
        // A lane draws for one query, and half of the keys.
        constexpr int kHalf = C::kColumns / 2;
        const Line line = rows_.line(C::strip_row(strip) + lane() % kStripRows);
        const uint32_t own =
            kept_keys(p_, p_.row_of(rows_.sequence, line.head, band_.rows.first + line.position),
                      first + lane() / kStripRows * kHalf, kHalf);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const uint32_t kept = __shfl_sync(kWholeWarp, own, 8 * n + lane() / kQuad) >> 2 * quad_lane();
#pragma unroll
          for (int j = 0; j < kOwnColumns / 2; ++j) {
            visit(2 * strip + n % 2, n / 2 * kOwnColumns / 2 + j, (kept >> column_step(j) & 1) != 0);
          }
        }
      }
    }
  }

 private:
  __device__ Line line_of(int i, int head) const {
    Line line = rows_.line(C::own_row(i));
    if constexpr (kTransposed) line.head = head;
    return line;
  }

  __device__ void add_alibi(Scores<C>& scores, int first, int head) const {
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) {
      const Line line = line_of(i, head);
      const float slope = p_.slopes[rows_.sequence * p_.slopes_stride + line.head];
      const auto distance = static_cast<float>(first + own_column(0) - line.position - band_.diagonal);
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) scores(i, j) -= slope * fabsf(distance + column_step(j));
    }
  }

  // Calls visit(score, a word that starts with its entry in `table`). Columns past the end take the last
  // one's.
  template <class Entry, class Visit>
  __device__ void look_up(const ScoresRef& table, Scores<C>& scores, int first, int head, Visit visit) const {
    const int64_t row_stride = kTransposed ? table.key_stride : table.query_stride;
    const int64_t column_stride = kTransposed ? table.query_stride : table.key_stride;
    const int64_t first_row = rows_.side.scores_origin(band_.rows);
    const int64_t first_column = (kTransposed ? p_.queries : p_.keys).scores_origin(band_.columns);
    const Entry* data = static_cast<const Entry*>(table.data) + first_column * column_stride;
    // read(entries, j) gives that of column j, from a row's entries.
    const auto visit_all = [&](auto read) {
#pragma unroll
      for (int i = 0; i < C::kOwnRows; ++i) {
        const Line line = line_of(i, head);
        const Entry* entries =
            data + table.offset(rows_.sequence, line.head, 0, 0) + (first_row + line.position) * row_stride;
#pragma unroll
        for (int j = 0; j < kOwnColumns; ++j) visit(scores(i, j), static_cast<uint32_t>(read(entries, j)));
      }
    };
    const bool inside = first >= 0 && first + C::kColumns <= band_.columns.length;
    const int64_t start = reinterpret_cast<uint64_t>(data) / sizeof(Entry) + first;
    const bool even = ((start | table.batch_stride | table.head_stride | row_stride) & 1) == 0;
    if (inside && (kTransposed || (column_stride == 1 && even))) {
      // Addresses differ by constants here, and one load serves a pair of neighbours.
      visit_all([&](const Entry* entries, int j) {
        const int64_t stride = kTransposed ? column_stride : 1;
        const Entry* own = entries + (first + own_column(0)) * stride;
        if constexpr (kTransposed) return load_bits<sizeof(Entry)>(own + column_step(j) * stride);
        return load_bits<2 * sizeof(Entry)>(own + column_step(j - j % 2)) >> j % 2 * 8 * sizeof(Entry);
      });
    } else {
      visit_all([&](const Entry* entries, int j) {
        const uint32_t column = min(static_cast<uint32_t>(first + own_column(j)), band_.columns.length - 1U);
        return load_bits<sizeof(Entry)>(entries + column * column_stride);
      });
    }
  }

  __device__ void mask(Scores<C>& scores, int first) const {
    // The bits below `count`.
    const auto lowest = [](int count) { return __funnelshift_lc(kWholeWarp, 0, max(count, 0)); };
#pragma unroll
    for (int word = 0; word * kWarpSize < C::kColumns; ++word) {
      const int start = first + word * kWarpSize;
      const uint32_t real = __ballot_sync(kWholeWarp, columns_.is_real(start + lane()));
#pragma unroll
      for (int i = 0; i < C::kOwnRows; ++i) {
        const int position = rows_.line(C::own_row(i)).position;
        const Range seen = band_.seen_by(position, position);
        const uint32_t visible =
            (real & lowest(seen.end - start) & ~lowest(seen.begin - start)) >> 2 * quad_lane();
#pragma unroll
        for (int j = 0; j < (kOwnColumns < 8 ? kOwnColumns : 8); ++j) {
          if ((visible >> column_step(j) & 1) == 0) scores(i, 8 * word + j) = -infinity();
        }
      }
    }
  }

  const AttentionParams& p_;
  const Band& band_;
  const OwnRows<C, kTransposed>& rows_;
  const Columns<C>& columns_;
  Range interior_;  // The columns that need no mask.
};

}  // namespace ng::tiled

// Which rows and columns of the scores fall to a block. The host knows no length, so each block finds its
// share from the spans, and the grid is only a bound.
#pragma once

#include "ops/attention/attention_tiles.cuh"
#include "runtime/cuda/scan.cuh"

namespace ng::tiled {

__device__ inline int clamp(int64_t value, int low, int high) {
  return static_cast<int>(clamped(value, low, high));
}

// Positions from `begin` up to `end`.
struct Range {
  int begin;
  int end;

  __device__ int size() const { return end - begin; }
  __device__ int tiles(int side) const { return (size() + side - 1) / side; }
};

// The scores of one sequence, or their transpose. A row sees the columns from row + low to row + high.
struct Band {
  Span rows;
  Span columns;
  int diagonal;
  int low;
  int high;

  __device__ Band(const AttentionParams& p, int sequence, bool transposed) {
    const Span queries = p.queries.span(sequence);
    const Span keys = p.keys.span(sequence);
    const int shift = static_cast<int>(p.diagonal(sequence, queries, keys));
    const int before = clamp(shift - p.left, -queries.length, keys.length);
    const int after = clamp(shift + p.right, -queries.length, keys.length);
    rows = transposed ? keys : queries;
    columns = transposed ? queries : keys;
    diagonal = transposed ? -shift : shift;
    low = transposed ? -after : before;
    high = transposed ? -before : after;
  }

  // The columns that any of the rows from `first` to `last` sees. With those swapped, that all of them see.
  __device__ Range seen_by(int first, int last) const {
    const int begin = clamp(int64_t{first} + low, 0, columns.length);
    return {begin, clamp(int64_t{last} + high + 1, begin, columns.length)};
  }
};

// The index in Schedule::bias_sums of a row of the queries or keys, for a query head.
__device__ inline int64_t sum_index(const AttentionParams& p, const Side& side, int sequence, int head,
                                    int row) {
  return ((side.packed ? 0 : sequence * p.query_heads) + head) * side.rows + row;
}

// The last for which `holds`, as it must for all before, or else 0. The warp probes 32 places at once.
template <class Holds>
__device__ int last_sequence(const AttentionParams& p, Holds holds) {
  int sequence = 0;
  for (int count = static_cast<int>(p.sequences); count > 1;) {
    const int step = (count + kWarpSize - 1) / kWarpSize;
    const bool passed = lane() * step < count && holds(sequence + lane() * step);
    const int skipped = __popc(__ballot_sync(kWholeWarp, passed) >> 1) * step;
    sequence += skipped;
    count = min(step, count - skipped);
  }
  return sequence;
}

// A block's share. Every warp works it out for itself.
template <class C, bool kTransposed = false>
class Work {
 public:
  bool exists = false;
  int sequence = 0;
  int head;  // The first of those that are folded together.
  int first_row;
  int slice = 0;
  int part = 0;
  int parts = 1;
  int cell;  // The block's index in the table of slots by lanes.

  __device__ Work(const AttentionParams& p, const Schedule& s) {
    uint32_t block = blockIdx.x;
    if constexpr (C::has(kSliced)) {
      slice = block % s.slices;
      block /= s.slices;
    }
    const int first_lane = block / (s.section * s.slots) * s.section;
    const uint32_t in_section = block - first_lane * s.slots;
    const uint32_t width = min(s.section, s.lanes - first_lane);
    const uint32_t own_lane = first_lane + in_section % width;
    uint32_t slot = in_section / width;
    head = own_lane % s.heads * s.fold.value;
    cell = slot * s.lanes + own_lane;

    const Side& side = kTransposed ? p.keys : p.queries;
    if (C::has(kSplit) && s.shares != 0) {
      slot = find_share(p, s, slot);
    } else {
      if constexpr (C::has(kSplit)) parts = s.splits;
      part = slot % parts;
      slot /= parts;
      sequence = own_lane / s.heads;
      if (side.packed) slot = find_packed(p, s, side, slot);
    }
    // Under a causal mask the last queries and the first keys have the most work, and should start first.
    const uint32_t tiles = tiles_of(s, side.span(sequence));
    exists = slot < tiles;
    first_row = (kTransposed ? slot : tiles - 1 - slot) * C::kRows;
  }

  // Of all the columns that the block's rows see.
  __device__ Range share_of(Range columns) const {
    if constexpr (!C::has(kSplit)) return columns;
    const auto boundary = [&](int index) {
      const int64_t tiles = int64_t{columns.tiles(C::kColumns)} * index / parts;
      return clamp(columns.begin + tiles * C::kColumns, columns.begin, columns.end);
    };
    return {boundary(part), boundary(part + 1)};
  }

 private:
  static constexpr uint32_t kNoTile = 0xFFFFFFFFU;

  __device__ static uint32_t tiles_of(const Schedule& s, Span span) {
    return (static_cast<uint32_t>(span.length * s.fold.value) + C::kRows - 1) / C::kRows;
  }

  // Packed sequence n has the slots from n + (its first row / the rows of a tile) on. That leaves room for
  // all its tiles, wastes at most one slot, and needs no sum over the sequences.
  __device__ uint32_t find_packed(const AttentionParams& p, const Schedule& s, const Side& side, int slot) {
    const auto first_slot = [&](int n) { return n + side.span(n).first * s.fold.value / C::kRows; };
    sequence = last_sequence(p, [&](int n) { return first_slot(n) <= slot; });
    return slot < first_slot(sequence) ? kNoTile : slot - first_slot(sequence);
  }

  // Each sequence gets parts in proportion to its keys, so that uneven lengths load all blocks alike.
  __device__ uint32_t find_share(const AttentionParams& p, const Schedule& s, int slot) {
    struct Load {
      int tiles;
      int keys;
    };
    const int sequences = static_cast<int>(p.sequences);
    const auto load_of = [&](int n) {
      if (n >= sequences) return Load{0, 0};
      const Band band(p, n, false);
      return Load{static_cast<int>(tiles_of(s, band.rows)), band.seen_by(0, band.rows.length - 1).size()};
    };
    int64_t total = 0;
#pragma unroll 1
    for (int n = lane(); n < sequences; n += kWarpSize) total += int64_t{load_of(n).tiles} * load_of(n).keys;
    const uint32_t most_keys = clamp(ceil_div(warp_reduce<Sum>(total), s.shares), s.least_keys, 0x7FFFFFFF);

#pragma unroll 1
    for (int first = 0; first < sequences; first += kWarpSize) {
      const Load load = load_of(first + lane());
      const int own_parts = max((load.keys + most_keys - 1) / most_keys, 1U);
      const int end = warp_prefix_sum(load.tiles * own_parts);
      const int passed = __popc(__ballot_sync(kWholeWarp, end <= slot));
      if (passed < kWarpSize) {
        slot -= __shfl_sync(kWholeWarp, end - load.tiles * own_parts, passed);
        sequence = first + passed;
        parts = __shfl_sync(kWholeWarp, own_parts, passed);
        part = slot % parts;
        return slot / parts;
      }
      slot -= __shfl_sync(kWholeWarp, end, kWarpSize - 1);
    }
    return kNoTile;
  }
};

// What a row of the block's tile stands for.
struct Line {
  int head;
  int position;  // Always inside the span.
  bool inside;   // Whether it got there without being moved.
};

// The block's own rows. No row's results depend on another's, so the holes among them need no masks: they are
// only written as zeros.
template <class C, bool kTransposed = false>
struct OwnRows {
  const Side& side;
  Span span;
  int sequence;
  int first_head;
  int first;
  Divisor fold;  // Keys are never folded.

  __device__ Line line(int row) const {
    const int position = kTransposed || fold.value == 1 ? first + row : fold.quotient(first + row);
    const int head = kTransposed ? first_head : first_head + first + row - position * fold.value;
    return {head, min(max(position, 0), span.length - 1), position >= 0 && position < span.length};
  }

  __device__ bool is_hole(Line of) const {
    return C::has(kHoles) && side.is_hole(sequence, span.first + of.position);
  }

  __device__ Row<C> row(const HeadsRef& tensor, int row) const {
    const Line of = line(row);
    return Row<C>(tensor, sequence, of.head, span.first + of.position, of.inside);
  }

  template <int kWidth>
  __device__ void fill(Tile<C, C::kRows, kWidth> tile, const HeadsRef& tensor, int first_col,
                       int size) const {
    tile.fill([&](int i) { return row(tensor, C::copied_row(i)); }, first_col, size);
  }
};

// The columns that a block streams. Those that are not real are read as zeros, and masked.
template <class C>
class Columns {
  static constexpr int kCopies = ceil_div(C::kColumns, C::kCopyStep);
  static constexpr bool kLooksAhead = C::has(kPaged) && C::has(kAligned);

 public:
  const Range range;

  // The whole warp must call.
  __device__ Columns(const AttentionParams& p, const Schedule& s, const Side& side, Span span, int sequence,
                     Range columns)
      : range(columns), p_(p), s_(s), sequence_(sequence), first_row_(span.first) {
    if (C::has(kHoles) && side.padding != nullptr) {
      // Most masks of padding leave no hole in a span. One look now then saves one for every tile.
      const uint8_t* padding = side.padding + sequence * side.rows + span.first;
      uint32_t found = 0;
#pragma unroll 8
      for (int position = range.begin + lane(); position < range.end; position += kWarpSize) {
        found |= padding[position];
      }
      if (__any_sync(kWholeWarp, found != 0)) holes_ = padding;
    }
    look_ahead(range.begin);
  }

  __device__ bool has_holes() const { return C::has(kHoles) && holes_ != nullptr; }
  __device__ bool is_real(int position) const {
    return static_cast<uint32_t>(position) < static_cast<uint32_t>(range.end) &&
           (!has_holes() || holes_[position] == 0);
  }

  __device__ Row<C> row(const HeadsRef& tensor, int head, int position) const {
    return row_on(C::has(kPaged) ? page_of(position) : 0, tensor, head, position, 0);
  }

  // Starts to fill `tile` with the rows from position `first` on, which look_ahead() was last given.
  template <int kWidth>
  __device__ void fill(Tile<C, C::kColumns, kWidth> tile, const HeadsRef& tensor, int head, int first,
                       int first_col, int size) const {
    tile.fill(
        [&](int i) {
          if constexpr (C::has(kPaged) && !kLooksAhead) return row(tensor, head, first + C::copied_row(i));
          return row_on(kLooksAhead ? pages_[i] : 0, tensor, head, first + C::copied_row(0),
                        i * C::kCopyStep);
        },
        first_col, size);
  }

  // Reads the page table a tile early, so that no copy waits for it.
  __device__ void look_ahead(int first) {
    if constexpr (kLooksAhead) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) pages_[i] = page_of(first + C::copied_row(i));
    }
  }

 private:
  __device__ int page_of(int position) const {
    const int32_t* table = p_.page_table + sequence_ * p_.pages_each;
    return position < range.end ? table[s_.page_size.quotient(first_row_ + position)] : 0;
  }

  __device__ Row<C> row_on(int page, const HeadsRef& tensor, int head, int position, int ahead) const {
    const bool real = is_real(position + ahead);
    if constexpr (C::has(kPaged)) {
      const uint32_t known_page = max(min(page, static_cast<int>(p_.pages) - 1), 0);
      const uint32_t row = s_.page_size.remainder(first_row_ + position + ahead);
      return Row<C>(tensor, known_page, head, row, real);
    } else {
      Row<C> result(tensor, sequence_, head, first_row_ + position, real);
      result.data += ahead * tensor.first.stride;
      return result;
    }
  }

  const AttentionParams& p_;
  const Schedule& s_;
  int sequence_;
  int first_row_;
  const uint8_t* holes_ = nullptr;
  int pages_[kCopies];
};

}  // namespace ng::tiled

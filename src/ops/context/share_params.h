// Where the tokens of a sequence lie under context parallelism. The host and the device share this
// arithmetic.
#pragma once

#include "ops/attention/attention_params.h"
#include "ops/search_params.h"

namespace ng {

inline constexpr int64_t kMostRoom = (int64_t{1} << 31) - 1;

struct RowRange {
  int64_t first;
  int64_t end;

  NG_PORTABLE int64_t count() const { return end > first ? end - first : 0; }
  NG_PORTABLE RowRange within(int64_t least, int64_t most) const {
    return {first > least ? first : least, end < most ? end : most};
  }
};

// A sequence is cut into 2 * ranks chunks, of which a rank has number `rank` and its mirror image. So its
// positions rise, and under a causal mask every rank has as much work.
struct SequenceShare {
  int64_t ranks;
  int64_t rank;
  int64_t chunk;

  NG_PORTABLE int64_t origin(int64_t half) const { return (half == 0 ? rank : 2 * ranks - 1 - rank) * chunk; }
  NG_PORTABLE int64_t position(int64_t row) const {
    return row < chunk ? origin(0) + row : origin(1) + row - chunk;
  }
  // The first row whose position is not less.
  NG_PORTABLE int64_t row_at(int64_t position) const {
    return clamped(position - origin(0), 0, chunk) + clamped(position - origin(1), 0, chunk);
  }
};

// One of a share's two chunks, or both. A whole sequence is the share of a single rank.
struct Chunks {
  int64_t ranks;
  int64_t rank;
  int64_t first;
  int64_t count;

  NG_PORTABLE SequenceShare share(int64_t room) const { return {ranks, rank, room / (2 * ranks)}; }
};

// Over all ranks: the rows that a sequence has, and how many of them are real.
struct SequenceSize {
  int64_t room;
  int64_t length;
};

// Rows count from the start of a rank's share of the sequence.
struct PartPlace {
  RowRange queries;
  RowRange keys;
  int64_t query_position;  // Of the first of each.
  int64_t key_position;
};

// Some queries meet some keys. A query sees those from `left` positions before its own to `right` after, and
// -1 is no bound.
struct Meeting {
  Chunks queries;
  Chunks keys;
  int64_t left;
  int64_t right;

  // Under a window, it keeps only the queries that see a key, and the keys that a query sees.
  NG_PORTABLE PartPlace place(SequenceSize of_queries, SequenceSize of_keys) const {
    const SequenceShare down = queries.share(of_queries.room);
    const SequenceShare across = keys.share(of_keys.room);
    RowRange seeing = real_rows(queries, down, of_queries.length);
    RowRange seen = real_rows(keys, across, of_keys.length);
    if (left >= 0 || right >= 0) {
      seeing = near(down, seeing, across, seen, right, left);
      seen = near(across, seen, down, seeing, left, right);
    }
    return {seeing, seen, down.position(seeing.first), across.position(seen.first)};
  }

 private:
  NG_PORTABLE static RowRange real_rows(const Chunks& chunks, const SequenceShare& share, int64_t length) {
    return RowRange{chunks.first * share.chunk, (chunks.first + chunks.count) * share.chunk}.within(
        0, share.row_at(length));
  }

  NG_PORTABLE static RowRange near(const SequenceShare& share, RowRange rows, const SequenceShare& other,
                                   RowRange others, int64_t before, int64_t after) {
    if (others.count() == 0) return {rows.first, rows.first};
    return rows.within(before < 0 ? 0 : share.row_at(other.position(others.first) - before),
                       after < 0 ? rows.end : share.row_at(other.position(others.end - 1) + after + 1));
  }
};

// Where the sequences of all ranks begin, if they are packed.
struct PackedOffsets {
  const int32_t* data;  // Null, or contiguous [sequences + 1].
  int64_t sequences;

  NG_PORTABLE int64_t room(int64_t sequence) const {
    return clamped(int64_t{data[sequence + 1]} - data[sequence], 0, kMostRoom);
  }
  // That of a row of one of `ranks` shares, or `sequences` after the last.
  NG_PORTABLE int64_t sequence_of(int64_t row, int64_t ranks) const {
    return partition_index<int64_t>(0, sequences, [&](int64_t i) { return data[i + 1] <= row * ranks; });
  }
  NG_PORTABLE bool divides(int64_t sequence, int64_t ranks) const {
    return room(sequence) % (2 * ranks) == 0;
  }
};

}  // namespace ng

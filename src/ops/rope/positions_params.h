#pragma once

#include "core/divisor.h"
#include "ops/conv/offsets_params.h"
#include "ops/search_params.h"

namespace ng {

// These stand for a position.
inline constexpr int kPaddingToken = -1;  // It is not rotated.
inline constexpr int kNoPosition = -2;    // It has no angles, and becomes NaN.

// Which sequence each row of a matrix of tokens belongs to, and where in it.
struct TokenGrid {
  Divisor rows_per_time;
  Divisor length;
  Divisor rows_per_sequence;
  Divisor batch;

  NG_PORTABLE static constexpr TokenGrid of(int64_t batch, int64_t length, bool sequence_first) {
    return {Divisor::of(sequence_first ? batch : 1), Divisor::of(length),
            Divisor::of(sequence_first ? 1 : length), Divisor::of(batch)};
  }

  NG_PORTABLE int rows() const { return batch.value * length.value; }
  NG_PORTABLE int time(int row) const { return length.remainder(rows_per_time.quotient(row)); }
  NG_PORTABLE int sequence(int row) const { return batch.remainder(rows_per_sequence.quotient(row)); }
};

// What the kernels that rotate know of positions. A table of them counts as sequences of one token each.
struct TokenPositions {
  TokenGrid grid;
  const int32_t* starts;  // Null if they are all zero.
  int limit;
  bool is_table;  // Only then does kPaddingToken mean padding.

  // Without branches, so that the loads of several rows can be in flight together.
  NG_PORTABLE int shifted(int row) const {
    const int start = starts[grid.sequence(row)];
    const uint32_t position = static_cast<uint32_t>(start) + grid.time(row);
    const int otherwise = is_table ? start : kNoPosition;
    const uint32_t end = limit;
    return position < end ? static_cast<int>(position) : otherwise;
  }

  NG_PORTABLE int operator[](int row) const { return starts == nullptr ? grid.time(row) : shifted(row); }
};

inline constexpr int kPositionThreads = 1024;

enum class SequenceFault : uint8_t { kNone, kOffsets, kChunks, kLength };

// A real token's sequence, and its position there before the sequence's start is added.
struct TokenPlace {
  int64_t sequence;  // Negative for padding.
  int64_t index;
};

// What a table of positions is made from. See ops::Positions.
struct PositionParams {
  TokenGrid grid;
  Offsets starts;
  Offsets offsets;
  Offsets cu_lengths;
  int64_t sequences;
  int64_t cp_size;
  int64_t cp_rank;
  int tokens;
  int limit;
  int32_t* table;

  // Over all ranks, with padding.
  NG_PORTABLE int64_t room(int64_t sequence) const {
    return offsets.data == nullptr ? grid.length.value * cp_size : offsets[sequence + 1] - offsets[sequence];
  }

  NG_PORTABLE int64_t length(int64_t sequence) const {
    return cu_lengths.data == nullptr ? room(sequence) : cu_lengths[sequence + 1] - cu_lengths[sequence];
  }

  NG_PORTABLE SequenceFault fault(int64_t sequence) const {
    if (offsets.data != nullptr && (offsets[0] != 0 || offsets[sequence + 1] < offsets[sequence] ||
                                    offsets[sequence + 1] > tokens * cp_size)) {
      return SequenceFault::kOffsets;
    }
    if (cp_size > 1 && room(sequence) % (2 * cp_size) != 0) return SequenceFault::kChunks;
    return length(sequence) < 0 || length(sequence) > room(sequence) ? SequenceFault::kLength
                                                                     : SequenceFault::kNone;
  }

  // No sequence may have a fault.
  NG_PORTABLE TokenPlace place(int row) const {
    int64_t sequence = grid.sequence(row);
    int64_t index = grid.time(row);
    if (offsets.data != nullptr) {
      // The first that ends after the token.
      sequence =
          partition_index(sequence, sequences, [&](int64_t i) { return offsets[i + 1] <= row * cp_size; });
      if (sequence == sequences) return {-1, 0};
      index -= offsets[sequence] / cp_size;
    }
    if (cp_size > 1) {
      const int64_t chunk = room(sequence) / (2 * cp_size);
      index += (index < chunk ? cp_rank : 2 * cp_size - 2 - cp_rank) * chunk;
    }
    return {index < length(sequence) ? sequence : -1, index};
  }

  NG_PORTABLE int64_t start(int64_t sequence) const { return starts.data == nullptr ? 0 : starts[sequence]; }

  NG_PORTABLE int position(const TokenPlace& token) const {
    if (token.sequence < 0) return kPaddingToken;
    const int64_t first = start(token.sequence);
    return first >= -token.index && first < limit - token.index ? static_cast<int>(first + token.index)
                                                                : kNoPosition;
  }
};

}  // namespace ng

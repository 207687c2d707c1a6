#pragma once

#include "core/formats.h"
#include "ops/context/share_params.h"

namespace ng {

inline constexpr int kContextThreads = 256;
inline constexpr int kRowLanes = 32;

// A job's `run` is called for each index below `count`, on either device.

struct PlacedSide {
  const int32_t* cumulative;  // Null, or the running sum of the real lengths.
  PackedOffsets offsets;
  int64_t room;     // Of each sequence, unless they are packed.
  int32_t* starts;  // For packed sequences. Either result may be null.
  int32_t* lengths;

  NG_PORTABLE SequenceSize size(int64_t sequence) const {
    const int64_t rows = offsets.data == nullptr ? room : offsets.room(sequence);
    if (cumulative == nullptr) return {rows, rows};
    return {rows, clamped(int64_t{cumulative[sequence + 1]} - cumulative[sequence], 0, rows)};
  }

  NG_PORTABLE void write(int64_t sequence, int64_t ranks, RowRange rows) const {
    if (lengths != nullptr) lengths[sequence] = static_cast<int32_t>(rows.count());
    if (starts == nullptr) return;
    starts[sequence] = static_cast<int32_t>(offsets.data[sequence] / ranks + rows.first);
    if (sequence + 1 == offsets.sequences)
      starts[sequence + 1] = static_cast<int32_t>(offsets.data[sequence + 1] / ranks);
  }
};

struct PlacePartJob {
  int64_t count;
  Meeting meeting;
  int64_t sequences;
  PlacedSide queries;
  PlacedSide keys;
  int32_t* shifts;   // Null, or one a sequence.
  uint8_t* skipped;  // Null, or [batch, rows]: set for a query that sees none of these keys.
  int64_t batch;
  int64_t rows;

  NG_PORTABLE PartPlace place(int64_t sequence) const {
    return meeting.place(queries.size(sequence), keys.size(sequence));
  }

  NG_PORTABLE bool sees_keys(int64_t index) const {
    const int64_t ranks = meeting.queries.ranks;
    const bool packed = queries.offsets.data != nullptr;
    const int64_t sequence = packed ? queries.offsets.sequence_of(index, ranks) : index / rows;
    if (sequence == sequences) return false;
    const PartPlace at = place(sequence);
    const int64_t row =
        packed ? index - queries.offsets.data[sequence] / ranks - at.queries.first : index % rows;
    return row >= 0 && row < at.queries.count() && at.keys.count() > 0;
  }

  NG_PORTABLE void run(int64_t index) const {
    if (skipped != nullptr && index < batch * rows) skipped[index] = sees_keys(index) ? 0 : 1;
    if (index >= sequences) return;
    const PartPlace at = place(index);
    queries.write(index, meeting.queries.ranks, at.queries);
    keys.write(index, meeting.keys.ranks, at.keys);
    if (shifts != nullptr) shifts[index] = static_cast<int32_t>(at.query_position - at.key_position);
  }
};

// For a part whose padding is given by masks. The kernels count positions from each side's first real row.
struct PlacePaddedPartJob {
  int64_t count;  // Of the batch's queries.
  Side queries;
  Side keys;
  int64_t lead;  // The row of the keys that lies on the diagonal of the first row of the queries.
  int64_t left;  // As in Meeting.
  int64_t right;
  int32_t* shifts;  // As in PlacePartJob.
  uint8_t* skipped;

  NG_PORTABLE void run(int64_t index) const {
    const int64_t sequence = index / queries.rows;
    const int64_t row = index % queries.rows;
    const Span seen = keys.span(sequence);
    if (shifts != nullptr && row == 0)
      shifts[sequence] = static_cast<int32_t>(lead + queries.span(sequence).first - seen.first);
    if (skipped == nullptr) return;
    const int64_t diagonal = lead + row - seen.first;
    const bool is_out_of_reach =
        (right >= 0 && diagonal + right < 0) || (left >= 0 && diagonal - left >= seen.length);
    skipped[index] = queries.is_hole(sequence, row) || seen.length == 0 || is_out_of_reach ? 1 : 0;
  }
};

struct StartSoftmaxJob {
  int64_t count;
  float* log_sum_exp;  // Contiguous [batch, heads, rows].
  int64_t heads;
  int64_t rows;
  const float* sinks;  // Null, or one logit a head.
  PackedOffsets offsets;
  int64_t ranks;

  NG_PORTABLE void run(int64_t index) const {
    float value = sinks == nullptr ? -float_of(kInfinityBits) : sinks[index / rows % heads];
    if (offsets.data != nullptr) {
      const int64_t sequence = offsets.sequence_of(index % rows, ranks);
      if (sequence < offsets.sequences && !offsets.divides(sequence, ranks)) value = float_of(~0U);
    }
    log_sum_exp[index] = value;
  }
};

struct ForkRandomStateJob {
  int64_t count;
  const int64_t* state;
  uint64_t branch;
  int64_t* forked;

  NG_PORTABLE void run(int64_t /*index*/) const {
    const RandomBits bits = philox(state, branch);
    forked[0] = static_cast<int64_t>((uint64_t{bits.words[0]} << 32 | bits.words[1]) >> 1);
    forked[1] = state[1];
  }
};

struct SharedRow {
  int64_t index;  // -1 if the offsets leave the tensor.
  bool is_sound;  // Otherwise its sequence does not divide, and what is written becomes NaN: all ones.
};

// Moves rows between `shares`, [count, batch, rows], and `joined`, [batch, count * rows].
struct MoveRowsParams {
  uint8_t* shares;
  uint8_t* joined;
  bool joins;
  int64_t count;
  int64_t batch;
  int64_t rows;
  int64_t row_bytes;
  PackedOffsets offsets;
  int64_t ranks;  // Those that have a share as large as `joined`.

  NG_PORTABLE int64_t all_rows() const { return count * batch * rows; }

  // The row of `shares` for one of `joined`.
  NG_PORTABLE SharedRow shared_row(int64_t index) const {
    int64_t row = index % (count * rows);
    int64_t start = 0;
    int64_t chunk = rows / 2;
    const auto at = [&](int64_t share, int64_t own, bool is_sound) {
      if (share < 0 || own < 0 || own >= rows) return SharedRow{-1, false};
      return SharedRow{(share * batch + index / (count * rows)) * rows + own, is_sound};
    };
    if (offsets.data != nullptr) {
      const int64_t sequence = offsets.sequence_of(row, ranks);
      start = offsets.data[sequence] / ranks;
      row -= start;
      const bool is_spare = sequence == offsets.sequences;
      chunk = is_spare || !offsets.divides(sequence, count * ranks)
                  ? 0
                  : offsets.room(sequence) / (2 * count * ranks);
      // Rows that lie in no chunk are dealt out.
      if (row < 0 || row >= 2 * count * chunk) return at(row % count, start / count + row / count, is_spare);
    }
    const int64_t place = row / chunk;
    const bool is_mirrored = place >= count;
    return at(is_mirrored ? 2 * count - 1 - place : place,
              start / count + (is_mirrored ? chunk : 0) + row % chunk, true);
  }
};

// total += part. Both have four axes, and `part` is contiguous.
struct AccumulateParams {
  const void* part;
  DType dtype;
  float* total;
  int64_t rows;
  int64_t cols;
  int64_t sizes[2];  // Of axes 1 and 2.
  int64_t strides[3];

  NG_PORTABLE int64_t offset_of(int64_t row) const {
    const int64_t outer = row / sizes[1];
    return outer / sizes[0] * strides[0] + outer % sizes[0] * strides[1] + row % sizes[1] * strides[2];
  }
};

}  // namespace ng

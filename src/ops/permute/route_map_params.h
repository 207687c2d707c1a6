#pragma once

#include "core/any_element.h"

namespace ng {

inline constexpr int kMapThreads = 256;
inline constexpr int kScanThreads = 1024;
inline constexpr int kScanBins = 8;   // To a block: one sector of each tile's counts.
inline constexpr int kMaskTile = 32;  // Tokens, one to a bit.
inline constexpr int kIdTile = 256;   // Ids that one warp ranks.
inline constexpr int kDigitBits = 10;
inline constexpr int kDigits = 1 << kDigitBits;
// The bin after the digits counts the tiles that need another round.
inline constexpr int kIdBins = kDigits + kScanBins;

// The middle of a counting sort. Each tile counts its items by bin, and a scan then replaces each count by
// the sum of those in earlier tiles.
struct Tally {
  int* counts;        // [tiles, bins]
  int* totals;        // [bins]
  const int* needed;  // If there is one, nothing is done unless it is set.
  int tiles;
  int bins;

  NG_PORTABLE bool is_skipped() const { return needed != nullptr && *needed == 0; }
  NG_PORTABLE int& at(int64_t tile, int bin) const { return counts[tile * bins + bin]; }
};

struct MaskMapParams {
  const void* mask;
  int64_t token_stride;
  int64_t expert_stride;
  int tokens;
  int experts;
  int capacity;
  int* map;
  Tally tally;
  uint32_t* bits;  // [tiles, experts]
  int* routes;     // How many there are, before any are dropped.
};

struct IdMapParams {
  MatrixRef ids;  // [tokens * slots, 1]
  int tokens;
  int slots;
  int experts;
  int capacity;
  int* map;
  Tally tally;
  int shift;       // Of the digit that this round sorts by.
  uint8_t* ranks;  // How many ids before each one in its tile have the same digit.
  int* order;      // The valid ids' places, sorted by their low digit.
  int* routes;     // How many ids are valid.

  NG_PORTABLE void record(int place, int row) const {
    map[place % slots * tokens + place / slots] = row < capacity ? row : -1;
  }
};

struct ChunkMapParams {
  MatrixRef sizes;  // [chunks, 1]
  MatrixRef order;
  int chunks;
  int rows;
  int* map;
  int* sources;       // [chunks + 1]: where each chunk starts, and where the last one ends.
  int* destinations;  // [chunks]
};

}  // namespace ng

#pragma once

#include "core/any_element.h"
#include "core/divisor.h"

namespace ng {

inline constexpr int kPermuteThreads = 128;
// A warp moves one piece of a token: this many runs in each lane.
inline constexpr int kPieceRuns = 4;

struct Route {
  int row;
  int column;  // Of the probabilities.
};

struct RouteMap {
  const int* entries;
  int tokens;
  int columns;
  int rows;
  bool listed;

  // These two return what the map holds, unchecked. A slot is below `columns`.
  NG_PORTABLE int slots(int64_t token) const { return listed ? list(token)[2 * int64_t{columns}] : columns; }
  NG_PORTABLE Route at(int64_t token, int slot) const {
    if (listed) return {list(token)[slot], list(token)[columns + slot]};
    return {entries[int64_t{slot} * tokens + token], slot};
  }
  NG_PORTABLE bool holds(Route route) const {
    return route.row >= 0 && route.row < rows && route.column >= 0 && route.column < columns;
  }

 private:
  NG_PORTABLE const int* list(int64_t token) const { return entries + token * (2 * int64_t{columns} + 1); }
};

// Each kernel reads some of these, and writes others.
struct PermuteParams {
  RouteMap map;
  int64_t width;
  Divisor pieces;  // Of a token.
  MatrixRef tokens;
  MatrixRef rows;
  MatrixRef inputs;     // The rows that were weighted.
  MatrixRef probs;      // [tokens, columns]
  MatrixRef row_probs;  // [rows, row_prob_parts], which add up to each row's value.
  int row_prob_parts;
  uint8_t* reached;   // [rows], zero at first.
  const int* routes;  // In its place: the first row that is not reached.
};

}  // namespace ng

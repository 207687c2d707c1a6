#pragma once

#include "core/portable.h"

namespace ng {

inline constexpr int kMostCopyAxes = 8;
inline constexpr int kCopyThreads = 256;
inline constexpr int kCopyRunsPerThread = 4;

struct CopyParams {
  const void* source;
  void* destination;
  DType source_dtype;
  DType destination_dtype;
  int rank;
  int64_t count;
  // Innermost axis first.
  int64_t shape[kMostCopyAxes];
  int64_t source_strides[kMostCopyAxes];
  int64_t destination_strides[kMostCopyAxes];
};

struct CopyOffsets {
  int64_t source;
  int64_t destination;
};

NG_PORTABLE CopyOffsets offsets_of(const CopyParams& p, int rank, int64_t element) {
  CopyOffsets offsets{0, 0};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t outer = axis + 1 < rank ? element / p.shape[axis] : 0;
    const int64_t index = element - outer * p.shape[axis];
    offsets.source += index * p.source_strides[axis];
    offsets.destination += index * p.destination_strides[axis];
    element = outer;
  }
  return offsets;
}

inline constexpr int kTransposeThreads = 256;

// The side of a GPU's tile, in elements, when it moves runs of `width`.
NG_PORTABLE constexpr int transpose_side(int width) { return width >= 8 ? 128 : 64; }

// A square of axes 0 and 1, or less at their ends.
struct CopyTile {
  CopyOffsets corner;
  int sides[2];
};

NG_PORTABLE int64_t count_tiles(const CopyParams& p, int side) {
  return ceil_div(p.shape[0], side) * ceil_div(p.shape[1], side) * (p.count / p.shape[0] / p.shape[1]);
}

template <class Index>
NG_PORTABLE CopyTile tile_at(const CopyParams& p, int side, Index index) {
  CopyTile tile{};
  const auto advance = [&](int axis, int step) {
    const auto count = static_cast<Index>(ceil_div(p.shape[axis], step));
    const int64_t first = static_cast<int64_t>(index % count) * step;
    index /= count;
    tile.corner.source += first * p.source_strides[axis];
    tile.corner.destination += first * p.destination_strides[axis];
    return static_cast<int>(p.shape[axis] - first < step ? p.shape[axis] - first : step);
  };
  tile.sides[0] = advance(0, side);
  tile.sides[1] = advance(1, side);
  for (int axis = 2; axis < p.rank; ++axis) advance(axis, 1);
  return tile;
}

}  // namespace ng

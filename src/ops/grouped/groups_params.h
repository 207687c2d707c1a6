// What kernels know of groups of rows, and of a matrix for each group.
#pragma once

#include "core/divisor.h"

namespace ng {

inline constexpr int kGroupTile = 128;
// The most separate tensors, or counts from the host, that ride in a kernel's parameters.
inline constexpr int kMostListed = 1024;

struct alignas(16) Group {
  int index;
  int first_row;
  int rows;
  int first_tile;

  NG_PORTABLE int tiles() const { return (rows + kGroupTile - 1) / kGroupTile; }
};

struct GroupsRef {
  // The groups; then what is left over, whose index is `count`; then the owner of each tile. Null for even
  // groups.
  const Group* table;
  int count;
  int even_rows;
  int most_tiles;

  // `index` may be `count`.
  NG_PORTABLE Group operator[](int index) const {
    if (table != nullptr) return table[index];
    return {index, index * even_rows, index < count ? even_rows : 0, index * (most_tiles / count)};
  }
  NG_PORTABLE Group left_over() const { return (*this)[count]; }
  // `tile` is less than most_tiles. Those that are not in use belong to left_over().
  NG_PORTABLE Group owner(int tile) const {
    return table != nullptr ? table[count + 1 + tile] : (*this)[tile / (most_tiles / count)];
  }
};

// Where a group's part of a buffer starts: so many bytes on for each row, tile and group before it.
struct GroupSteps {
  int64_t row;
  int64_t tile;
  int64_t group;

  NG_PORTABLE int64_t bytes_to(const Group& g) const {
    return g.first_row * row + g.first_tile * tile + g.index * group;
  }
  template <class T>
  NG_PORTABLE T* into(T* whole, const Group& g) const {
    return (T*)((const char*)whole + bytes_to(g));  // NOLINT(*-casting, *-cast): it keeps T's constness.
  }
};

// Matrices of one shape, type and stride that lie anywhere.
struct MatrixList {
  void* data[kMostListed];  // NOLINT(*-c-arrays)
};

struct ListedRowsParams {
  Divisor rows;  // Of each matrix.
  int64_t stride;
  DType dtype;
  MatrixList list;
};

inline constexpr int kGroupSumThreads = 128;

struct GroupSumParams {
  GroupsRef groups;
  const float* partials;  // [tiles, cols]
  int64_t cols;
  MatrixRef sums;

  NG_PORTABLE float sum(int index, int64_t col) const {
    const Group g = groups[index];
    float total = 0.0F;
    for (int tile = g.first_tile; tile < g.first_tile + g.tiles(); ++tile)
      total += partials[tile * cols + col];
    return total;
  }
};

inline constexpr int kGroupTableThreads = 1024;

struct GroupTableParams {
  const void* counts;
  int64_t stride;
  int count;
  int rows;
  int most_tiles;
  Group* table;
};

struct HostCounts {
  int values[kMostListed];  // NOLINT(*-c-arrays)
};

struct CountUploadParams {
  int* counts;
  int count;
};

}  // namespace ng

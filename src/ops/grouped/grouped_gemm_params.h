// A grouped product as its back ends see it: for each group, out[m, n] = a[m, k] * b[n, k]^T.
#pragma once

#include "core/formats.h"
#include "ops/grouped/groups_params.h"

namespace ng {

inline constexpr int kScaleBlock = 128;  // The elements of the sum that share an FP32 scale.

// An operand. Its lines are its m or n runs of k elements.
struct GroupedSide {
  const char* data;
  GroupSteps steps;
  int64_t stride;  // In bytes: from line to line, or along the sum if `transposed`.
  DType dtype;
  bool transposed;
  bool listed;  // The MatrixList stands in for `data` and `steps`.

  const float* scales;  // Those of FP8 blocks, or null.
  GroupSteps scale_steps;
  int64_t line_stride;
  int64_t block_stride;
  int height_bits;  // A scale serves 2^height_bits lines.

  const float* factors;  // One for each group, or null.
  int64_t factor_stride;
  float divisor;

  NG_PORTABLE float factor(const Group& g) const {
    return factors == nullptr ? 1.0F : factors[g.index * factor_stride] / divisor;
  }
  // The scale of a line's first block.
  NG_PORTABLE const float* scales_of(const Group& g, int line) const {
    return scale_steps.into(scales, g) + (line >> height_bits) * line_stride;
  }
};

struct GroupedGemmParams {
  GroupsRef groups;
  bool over_rows;  // A group's size is k, and not m.
  int m;
  int n;
  int k;  // If over_rows, the sum is a multiple of this long.
  GroupedSide a;
  GroupedSide b;
  char* out;
  GroupSteps out_steps;
  int64_t out_stride;  // In bytes.
  DType out_dtype;
  bool out_listed;
  bool accumulate;
  MatrixRef bias;  // [groups, n], of out's type.

  NG_PORTABLE int m_of(const Group& g) const { return over_rows ? m : g.rows; }
  NG_PORTABLE int k_of(const Group& g) const { return over_rows ? (g.rows + k - 1) / k * k : k; }
  NG_PORTABLE float factor(const Group& g) const { return a.factor(g) * b.factor(g); }

  // `List` is MatrixList, or `none` if nothing is listed.
  template <class List>
  NG_PORTABLE const char* b_of(const Group& g, const List& list) const {
    if constexpr (kPresent<List>) {
      if (b.listed) return static_cast<const char*>(list.data[g.index]);
    }
    return b.steps.into(b.data, g);
  }

  // Null if there is nothing to write.
  template <class List>
  NG_PORTABLE char* out_of(const Group& g, const List& list) const {
    if (accumulate && g.rows == 0) return nullptr;
    if constexpr (kPresent<List>) {
      if (out_listed) return static_cast<char*>(list.data[g.index]);
    }
    return out_steps.into(out, g);
  }
};

// The portable kernel's tiles.
inline constexpr int kPortableTile = kGroupTile;
inline constexpr int kPortableThreads = 256;

}  // namespace ng

#pragma once

#include "core/any_element.h"
#include "core/divisor.h"

namespace ng {

inline constexpr int kBalanceThreads = 256;
inline constexpr int kBalanceTile = 16 * kBalanceThreads;  // Elements.

struct BalanceLossParams {
  int64_t elements;
  Divisor cols;
  float factor;
  MatrixRef probs;   // Contiguous. In backward, their gradient.
  MatrixRef counts;  // [cols, 1]
  MatrixRef grad_loss;
  float* partials;  // One for each tile.
};

// A run of elements, which need not begin or end with a row.
struct BalanceTile {
  NG_PORTABLE BalanceTile(const BalanceLossParams& p, int64_t index)
      : first(index * kBalanceTile),
        size(static_cast<int>(p.elements - first < kBalanceTile ? p.elements - first : kBalanceTile)),
        first_col(static_cast<int>(first % p.cols.value)) {}

  NG_PORTABLE float count(const BalanceLossParams& p, int i) const {
    return load_any<float>(p.counts, p.cols.remainder(first_col + i));
  }

  int64_t first;
  int size;
  int first_col;
};

}  // namespace ng

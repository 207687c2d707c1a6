// How many consecutive rows of a matrix fall to each expert.
#pragma once

#include <vector>

#include "ops/grouped/groups.h"

namespace ng::layers {

struct RowCounts {
  Tensor tensor;                // Read as the program runs, so that one plan serves any counts.
  std::vector<int64_t> values;  // Or else they are part of the program.

  explicit operator bool() const { return tensor || !values.empty(); }
  ops::Groups groups(Program& program, std::string_view op, int64_t rows) const {
    return tensor ? ops::ragged_groups(program, op, "m_splits", tensor, rows)
                  : ops::ragged_groups(program, op, "m_splits", values, rows);
  }
};

}  // namespace ng::layers

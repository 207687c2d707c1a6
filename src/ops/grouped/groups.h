// How the rows of a matrix divide into consecutive groups, such as the tokens of each expert.
//
// Only kernels know the sizes, so one plan serves them all. Each group is cut into tiles of kGroupTile rows,
// and no tile holds rows of two groups.
#pragma once

#include <span>
#include <string_view>

#include "ops/grouped/groups_params.h"
#include "runtime/program.h"

namespace ng::ops {

struct Groups {
  int64_t count = 0;
  int64_t rows = 0;  // Of the whole matrix.
  Tensor table;      // What GroupsRef reads. Absent if all groups have rows / count rows.

  bool is_even() const { return !table; }
  // The most tiles that any sizes can need.
  int64_t tiles() const;
  // The rows that it takes to start each group on a new tile.
  int64_t padded_rows() const { return tiles() * kGroupTile; }
  void keep(Program& program) const { program.keep(table); }

  template <class Params>
  void bind(Arguments<Params>& args, GroupsRef& field) const {
    field = {nullptr, static_cast<int>(count), static_cast<int>(rows / count), static_cast<int>(tiles())};
    args.bind(field.table, table);
  }
};

// `counts` is int32 or int64 [groups], and is read when the program runs. The CPU then raises unless they add
// up to `rows`. A GPU takes a negative count as 0 and cuts the groups off at `rows`; rows that are left over
// belong to no group. `op` and `name` are for messages.
Groups ragged_groups(Program& program, std::string_view op, std::string_view name, const Tensor& counts,
                     int64_t rows);
// The same for counts that are checked now and become part of the program, which suits one that runs once.
Groups ragged_groups(Program& program, std::string_view op, std::string_view name,
                     std::span<const int64_t> counts, int64_t rows);
Groups even_groups(std::string_view op, int64_t count, int64_t rows_each);

// sums[g, j] = the sum of partials[t, j] over the tiles t of group g, in order. `partials` is contiguous
// FP32.
void sum_tiles(Program& program, const Groups& groups, const Tensor& partials, const Tensor& sums);

// Raises unless the counts are not negative and add up to `rows`.
void check_counts(std::string_view op, std::string_view name, std::span<const int64_t> counts, int64_t rows);

}  // namespace ng::ops

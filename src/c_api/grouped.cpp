#include "c_api/grouped.h"

namespace ng::c_api {

ops::Groups read_groups(Call& call, const std::string& name, const ng_groups* groups) {
  const char* op = call.op();
  const ng_groups given = call.read(name, groups);
  require(given.count >= 1 && given.rows >= 0, "{}: {} has count {} and rows {}. Pass at least 1 and 0.", op,
          name, given.count, given.rows);
  require(given.host_counts == nullptr || given.counts == nullptr,
          "{}: {} has both host_counts and counts. Set one of them to NULL.", op, name);
  if (given.host_counts != nullptr) {
    return ops::ragged_groups(call.program(), op, name + ".host_counts",
                              {given.host_counts, static_cast<size_t>(given.count)}, given.rows);
  }
  if (const Tensor counts = call.optional_input(name + ".counts", given.counts)) {
    Check(op, name + ".counts", counts).shape({given.count});
    return ops::ragged_groups(call.program(), op, name + ".counts", counts, given.rows);
  }
  require(given.rows % given.count == 0,
          "{}: {} has {} rows, which {} groups cannot share equally. Pass counts.", op, name, given.rows,
          given.count);
  return ops::even_groups(op, given.count, given.rows / given.count);
}

ops::PerGroup read_per_group(Call& call, const std::string& name, const ng_per_group* tensors, int64_t count,
                             bool outputs) {
  const ng_per_group given = call.read(name, tensors);
  require((given.stacked == nullptr) != (given.parts == nullptr),
          "{}: {} has {} `stacked` {} `parts`. Set one.", call.op(), name,
          given.parts == nullptr ? "neither" : "both", given.parts == nullptr ? "nor" : "and");
  const auto declare = [&](const std::string& full_name, const DLTensor* tensor) {
    return outputs ? call.optional_output(full_name, tensor) : call.input(full_name, tensor);
  };
  if (given.stacked != nullptr) return {.stacked = declare(name + ".stacked", given.stacked)};
  require(count >= 1 && count <= kMostListed,
          "{}: {} has {} parts. Pass from 1 to {}, or stack them in one tensor.", call.op(), name, count,
          kMostListed);
  ops::PerGroup result;
  for (int64_t i = 0; i < count; ++i)
    result.parts.push_back(declare(format("{}.parts[{}]", name, i), given.parts[i]));
  return result;
}

DType check_matrices(const char* op, std::string_view name, const ops::PerGroup& matrices,
                     const ops::Groups& groups) {
  require(groups.is_even(),
          "{}: {} has matrices of one shape, but its groups have counts. Set those to NULL.", op, name);
  const Tensor& first = matrices.stacked ? matrices.stacked : matrices.parts.front();
  Check(op, name, first).rank(matrices.stacked ? 3 : 2);
  return matrices.check(op, name, groups.count, {groups.rows / groups.count, first.cols()});
}

}  // namespace ng::c_api

using namespace ng;
using namespace ng::c_api;

ng_status ng_group_tiles(const ng_groups* groups, int64_t* tiles) {
  return guarded(__func__, [&, op = __func__] {
    Call call(op);
    call.require_pointer("tiles", tiles);
    *tiles = read_groups(call, "groups", groups).tiles();
  });
}

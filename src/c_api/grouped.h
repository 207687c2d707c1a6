// The C API's forms of groups, and of a tensor for each.
#pragma once

#include "c_api/call.h"
#include "ops/grouped/grouped_tensor.h"

namespace ng::c_api {

// Some tensor of the call must have been declared, which gives the program its device.
ops::Groups read_groups(Call& call, const std::string& name, const ng_groups* groups);
// `count` is that of the groups. Outputs may have NULL among their parts.
ops::PerGroup read_per_group(Call& call, const std::string& name, const ng_per_group* tensors, int64_t count,
                             bool outputs = false);
// Checks that these are matrices of one shape, which make up `groups`.
DType check_matrices(const char* op, std::string_view name, const ops::PerGroup& matrices,
                     const ops::Groups& groups);

}  // namespace ng::c_api

#pragma once

#include "c_api/call.h"
#include "ops/rope/rope.h"

namespace ng::c_api {

// `name` is that of the options. The angles may be NULL.
ops::Rope read_rope(Call& call, const DLTensor* angles, const std::string& name,
                    const ng_rope_options* options);

}  // namespace ng::c_api

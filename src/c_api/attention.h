#pragma once

#include "c_api/call.h"
#include "ops/attention/attention.h"

namespace ng::c_api {

// Without query, key and value. `head_size` is the query's.
ops::Attention read_attention_options(Call& call, const ng_attention_options* options, int64_t head_size);

}  // namespace ng::c_api

#pragma once

#include <string_view>

#include "ops/kv_cache/kv_cache_params.h"

namespace ng::ops {

void append_to_cache_cpu(std::string_view op, const CacheAppendParams& p, int64_t word_bytes);
void move_cache_rows_cpu(const CacheMoveParams& p, int64_t word_bytes);

}  // namespace ng::ops

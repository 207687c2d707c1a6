// Indices and offsets, which callers give as int32 or int64.
#pragma once

#include "core/portable.h"

namespace ng {

NG_PORTABLE int64_t integer_at(const void* data, bool is_int32, int64_t index) {
  return is_int32 ? static_cast<const int32_t*>(data)[index] : static_cast<const int64_t*>(data)[index];
}

}  // namespace ng

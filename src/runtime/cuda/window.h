#pragma once

#include "core/dtype.h"
#include "runtime/cuda/window_params.h"
#include "runtime/target.h"

namespace ng::cuda {

// For boxes of `rows` rows that are `stride` bytes apart, a multiple of 16. Loads give zero from column
// `cols` on, and stores stop there. A target without a device gets a blank.
Window make_window(const Target& target, DType dtype, int rows, int64_t cols, int64_t stride);

}  // namespace ng::cuda

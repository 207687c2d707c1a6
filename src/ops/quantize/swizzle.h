// Blocks' scales in the order that Blackwell's tensor cores read them.
#pragma once

#include "ops/quantize/operand.h"

namespace ng::ops {

// The scales of `rows` lines become bytes in tiles of 128 lines by 4 blocks, padded with zeros. With C blocks
// to a padded line, that of line m and block k is at
//
//   m / 128 * 128 * C + k / 4 * 512 + m % 32 * 16 + m % 128 / 32 * 4 + k % 4.
//
// FP32 scales, which must be powers of two, become MXFP8's: one exponent for every 32 elements.
// `out` is contiguous, aligned to a word, and of swizzled_shape().
void swizzle_scales(Program& program, Blocks blocks, const Tensor& scales, int64_t rows, const Tensor& out);

// [pad128(rows), C]
Dims swizzled_shape(Blocks blocks, const Tensor& scales, int64_t rows);

}  // namespace ng::ops

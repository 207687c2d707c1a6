// Quantizes a matrix whose elements are spread over ranks, each of which holds one range of them in row-major
// order, as a sharded optimizer holds master weights. A range may begin and end anywhere, even inside a
// block.
//
//   1. Each rank calls ng_partial_amax().
//   2. The ranks take the maximum of `block_amax` and of the quantizer's amax. Compared as int32, they keep
//      a NaN.
//   3. Each rank calls ng_partial_cast(), which writes its own codes and all the scales.
//
// The codes, joined, and the scales have the bits that ng_quantize() gives the whole matrix.
#ifndef NARROWGAUGE_SHARD_H_
#define NARROWGAUGE_SHARD_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ng_shard_rounding;
enum { NG_SHARD_ROUNDING_NONE = 0, NG_SHARD_ROUNDING_FLOAT16 = 1, NG_SHARD_ROUNDING_BFLOAT16 = 2 };

// With NVFP4, `start` and N are even, and `cols` is a multiple of 16.
typedef struct ng_shard {
  size_t struct_size;
  const DLTensor* values;  // Wide [N]: the matrix's elements from `start` on. N may be 0.
  int64_t start;
  int64_t rows;
  int64_t cols;
  ng_shard_rounding rounding;  // Values are first rounded to this type, as a model's own weights would be.
  // Flag, for block scaling and MXFP8: blocks run down the columns. The codes keep the shard's order, so
  // those of all ranks are the transpose of ng_output's `columnwise`.
  int32_t columnwise;
} ng_shard;

// Overwrites `block_amax`, with 0 for the blocks that the shard does not reach. It is contiguous float32
// [ceil(rows / H), ceil(cols / W)] for blocks of H rows and W columns, and NULL for per-tensor scaling. With
// MXFP8 and NVFP4, a block that holds a NaN gets NaN.
//
// The quantizer's amax is written as by ng_quantize(), and only block scaling and MXFP8 can do without it.
// The quantizer has no hadamard_amax and no random_state.
ng_status ng_partial_amax(const ng_shard* shard, const ng_quantizer* quantizer, const DLTensor* block_amax,
                          ng_stream stream);

// Reads `block_amax` and the quantizer's amax, which are now those of the whole matrix. `codes` is
// contiguous: FP8 [N], or for NVFP4 uint8 [N / 2]. `scale_inv` is as quantize.h gives it for the whole
// matrix, or for its transpose if the shard is columnwise.
ng_status ng_partial_cast(const ng_shard* shard, const ng_quantizer* quantizer, const DLTensor* block_amax,
                          const DLTensor* codes, const DLTensor* scale_inv, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_SHARD_H_

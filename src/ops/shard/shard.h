// Quantizes a matrix whose elements are spread over ranks, each of which holds one range of them in row-major
// order, as a sharded optimizer holds master weights.
//
// Each rank measures its shard, the ranks take the maximum of their amaxes, and each casts its shard. Their
// codes, joined, are those that write() gives the whole matrix.
#pragma once

#include <string_view>

#include "ops/quantize/quantize.h"

namespace ng::ops {

struct Shard {
  Tensor values;  // Wide, of rank 1, and maybe empty.
  int64_t start = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  std::optional<DType>
      rounding;             // The type that the whole matrix would be quantized from, if not that of values.
  bool columnwise = false;  // Blocks run down the columns. The codes keep the shard's order.
};

// That of the FP32 matrix which has an amax for each block, where the block lies. Empty for per-tensor
// scaling.
Dims block_amax_shape(const Quantizer& quantizer, const Shard& shard);

// Overwrites `block_amax`, with zero for the blocks that the shard does not reach. Treats quantizer.amax as
// write() does. An amax that is NaN has the largest bits, so a maximum of the amaxes as int32 keeps it.
void partial_amax(Program& program, std::string_view op, const Shard& shard, const Quantizer& quantizer,
                  const Tensor& block_amax);

// Reads the amaxes of the whole matrix. Writes the shard's `codes`, all of `scale_inv`, and, if it is
// present, per-tensor scaling's `scale`.
void partial_cast(Program& program, std::string_view op, const Shard& shard, const Quantizer& quantizer,
                  const Tensor& block_amax, const Tensor& codes, const Tensor& scale_inv,
                  const Tensor& scale = {});

}  // namespace ng::ops

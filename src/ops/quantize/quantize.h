// Writers: what becomes of a producer's values. One pass over them writes any of the outputs below.
#pragma once

#include "ops/quantize/producer.h"

namespace ng::ops {

enum class Scaling : uint8_t {
  kNone,     // High precision.
  kDelayed,  // One scale for the tensor, known in advance.
  kCurrent,  // One scale for the tensor, from its own amax, which takes a pass of its own.
};

// How one tensor is quantized, with the state that this needs.
struct Quantizer {
  Scaling scaling = Scaling::kNone;
  DType format = DType::kE4M3;
  bool power_of_two = false;  // kCurrent: round the scale down to one.
  float amax_epsilon = 0;     // kCurrent: the least amax that a scale is made from.
  Tensor scale;               // kDelayed: read.
  Tensor amax;                // Optional. kDelayed raises it to max |x|; the others overwrite it with that.
};

// FP8 tensor cores read rows in units of this many elements.
inline constexpr int64_t kFp8Padding = 16;

// Absent outputs are skipped. Each may have any strides.
struct Outputs {
  Tensor plain;         // [..., cols], in the producer's type. What is quantized is then the rounded value.
  Tensor rowwise;       // [..., cols], FP8.
  Tensor columnwise;    // [cols, rows], FP8.
  bool padded = false;  // The FP8 matrices' rows extend to a multiple of kFp8Padding, which is to be zeroed.
  Tensor scale;         // The scale that was used,
  Tensor scale_inv;     // and its reciprocal.
  Tensor column_sums;   // [cols]: a bias gradient, summed before any rounding.
};

void write(Program& program, const Producer& producer, const Quantizer& quantizer, const Outputs& outputs);
// Writes the plain values to a new matrix.
Tensor materialize(Program& program, const Producer& producer);

}  // namespace ng::ops

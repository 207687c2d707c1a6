// Writers: what becomes of a producer's values. One pass over them writes any of the outputs below.
#pragma once

#include "ops/custom/custom_quantizer.h"
#include "ops/quantize/blocks.h"
#include "ops/quantize/producer.h"

namespace ng::ops {

struct Groups;

enum class Scaling : uint8_t {
  kNone,     // High precision.
  kDelayed,  // One scale for the tensor, known in advance.
  kCurrent,  // One scale for the tensor, from its own amax, which takes a pass of its own.
  kBlock,    // FP8 with an FP32 scale for every 128 elements.
  kMx,       // FP8 with a power of two for every 32.
  kNvfp4,    // E2M1 with an E4M3 scale for every 16, relative to the tensor's amax.
};

// How one tensor is quantized, with the state that this needs.
struct Quantizer {
  Scaling scaling = Scaling::kNone;
  DType format = DType::kE4M3;  // Of FP8 codes.
  bool power_of_two = false;    // kDelayed, kCurrent, kBlock: round scales down to one.
  float amax_epsilon = 0;       // kCurrent, kBlock: the least amax that a scale is made from.
  Tensor scale;                 // kDelayed: read.
  // Optional, except for kNvfp4. kDelayed raises it to max |x|; the others overwrite it with that.
  Tensor amax;

  bool square = false;      // kBlock, kNvfp4: a scale serves as many rows as it does columns.
  bool hadamard = false;    // kNvfp4: transform each 16 of a column, for the columnwise codes.
  Tensor hadamard_amax;     // Is then to those what `amax` is to the rowwise ones.
  bool knows_amax = false;  // kCurrent, kNvfp4: read the amaxes, and do not measure them.
  bool stochastic = false;  // kNvfp4: round by the noise of `random_state`.
  Tensor random_state;
  uint8_t noise_stream = 0;  // Quantizers that share a state differ in this.

  CustomQuantizer custom;  // kNone: the caller's own format, for the functions of operand.h.

  bool quantizes() const { return scaling != Scaling::kNone || custom; }
  Blocks blocks() const;
  // That of the tensors which hold its codes.
  DType code_dtype() const { return scaling == Scaling::kNvfp4 ? DType::kUInt8 : format; }
};

// Sets what decides the scales and codes of blocks of values that have type `dtype`.
inline void set_block_rule(BlockParams& p, const Quantizer& quantizer, DType dtype) {
  p.dtype = dtype;
  p.format = quantizer.format;
  p.square = quantizer.square;
  p.hadamard = quantizer.hadamard;
  p.power_of_two = quantizer.power_of_two;
  p.amax_epsilon = quantizer.amax_epsilon;
  p.largest_scale = dtype == DType::kBFloat16 ? bf16{0x7F7F}.decode() : kFloatMax;
}

// FP8 tensor cores read rows in units of this many bytes.
inline constexpr int64_t kFp8Padding = 16;

// Absent outputs are skipped. Each may have any strides.
struct Outputs {
  Tensor plain;           // [..., cols], in the producer's type. What is quantized is then the rounded value.
  Tensor rowwise;         // Codes of [..., cols].
  Tensor columnwise;      // Codes of [cols, rows].
  bool padded = false;    // The codes' rows extend to a multiple of kFp8Padding, which is to be zeroed.
  Tensor scale;           // The tensor's one scale,
  Tensor scale_inv;       // and its reciprocal.
  Tensor column_sums;     // [cols]: a bias gradient, summed before any rounding.
  Tensor rowwise_scales;  // Those of the blocks, needed with the codes.
  Tensor columnwise_scales;
  // If set, each group is written as a matrix of its own, in the layout of ops/grouped/grouped_tensor.h.
  const Groups* groups = nullptr;
};

void write(Program& program, const Producer& producer, const Quantizer& quantizer, const Outputs& outputs);
// Writes the plain values to a new matrix.
Tensor materialize(Program& program, const Producer& producer);

}  // namespace ng::ops

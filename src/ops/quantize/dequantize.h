// Codes back to high precision.
#pragma once

#include <string_view>

#include "ops/quantize/dequantize_params.h"
#include "ops/quantize/operand.h"

namespace ng::ops {

// The operand's values, of `dtype`, with x.length() columns. The codes may have any rank and strides. A
// Hadamard transform is not undone. `op` is the name for messages.
Producer dequantize(Program& program, std::string_view op, const Operand& x, DType dtype);

// Codes times their blocks' scales, without NVFP4's factor for the whole tensor.
Producer apply_block_scales(Program& program, const Operand& x, DType dtype);

// The factor that `x` has for its whole tensor. `x` may have been widened since it was quantized.
template <class Params>
void bind_factor(Arguments<Params>& args, TensorFactor& field, const Operand& x) {
  field.divisor = x.amax ? kNvfp4Range : 1.0F;
  args.bind(field.scale, x.amax || x.blocks != Blocks::kNone ? x.amax : x.scale_inv);
}

}  // namespace ng::ops

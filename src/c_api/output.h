// The C API's forms of a fused output and of a GEMM operand.
#pragma once

#include "c_api/call.h"
#include "ops/quantize/operand.h"

namespace ng::c_api {

// All but the format, which the codes give. With `groups`, its scale and amaxes have a number for each.
ops::Quantizer read_quantizer(Call& call, const std::string& name, const ng_quantizer* pointer,
                              const ops::Groups* groups = nullptr);

// Checks the caller's description against the producer, whose values have `shape`, and plans the writing.
void write_output(Call& call, const ops::Producer& producer, const Dims& shape, std::string_view name,
                  const ng_output* output, const ops::Groups* groups = nullptr);

// The second leaves the checks of its tensors to the op.
ops::Operand read_operand(Call& call, std::string_view name, const ng_operand* operand);
ops::Operand declare_operand(Call& call, std::string_view name, const ng_operand* operand);

}  // namespace ng::c_api

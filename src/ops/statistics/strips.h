// What measure() and restore() share: a matrix, and one orientation of its codes.
#pragma once

#include <string_view>

#include "ops/grouped/grouped_tensor.h"
#include "ops/quantize/dequantize.h"
#include "ops/statistics/strips_params.h"

namespace ng::ops {

struct Codes {
  Operand operand;  // It may also hold wide values, as a quantizer that is written in Python leaves them.
  bool columnwise = false;
  bool hadamard = false;  // NVFP4's columnwise codes are those of transformed strips.
};

// Checks that `codes` are those of `matrix`, and returns them with contiguous rows. `groups` may be empty.
Codes checked_codes(Program& program, std::string_view op, const Tensor& matrix, const Groups& groups,
                    Codes codes);

template <class Params>
void bind_matrix(Arguments<Params>& args, GroupedMatrix& field, std::string_view op, const Tensor& matrix,
                 const Groups& groups) {
  field = {nullptr, matrix.stride(0), matrix.stride(1), matrix.dtype, matrix.cols()};
  args.bind(field.data, matrix);
  (groups.count > 0 ? groups : even_groups(op, 1, matrix.rows())).bind(args, field.groups);
}

template <class Params>
void bind_codes(Arguments<Params>& args, StripCodes& field, const Codes& codes) {
  const Operand& operand = codes.operand;
  args.bind(field.operand.codes, operand.data);
  if (operand.blocks != Blocks::kNone) bind_scales(args, field.operand.block_scales, operand.scale_inv);
  bind_factor(args, field.operand.factor, operand);
  const Tensor& factors = operand.blocks == Blocks::kNone ? operand.scale_inv : operand.amax;
  field.factor_stride = factors && factors.numel() > 1 ? factors.stride(0) : 0;
  field.blocks = operand.blocks;
  field.columnwise = codes.columnwise;
  field.hadamard = codes.hadamard;
}

}  // namespace ng::ops

#include "ops/grouped/listed_codes.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "ops/copy/copy.h"
#include "ops/grouped/listed_codes_params.h"
#include "ops/grouped/moves.h"
#include "ops/quantize/dequantize.h"

namespace ng::ops {
namespace {

std::vector<Tensor> each(std::span<const Operand> parts, Tensor Operand::* member) {
  std::vector<Tensor> tensors;
  tensors.reserve(parts.size());
  for (const Operand& part : parts) tensors.push_back(part.*member);
  return tensors;
}

// Each part goes to the start of its equal share of `axis`.
void stack_along(Program& program, const std::vector<Tensor>& parts, const Tensor& whole, int axis) {
  const int64_t count = std::ssize(parts);
  const int64_t share = whole.size(axis) / count;
  if (parts.front().size(axis) < share) fill_zero(program, whole);
  Tensor out = whole;
  out.shape = {count, parts.front().rows(), parts.front().cols()};
  out.strides = {share * whole.stride(axis), whole.stride(0), whole.stride(1)};
  stack(program, parts, out);
}

}  // namespace

Producer dequantize_listed(Program& program, std::span<const Operand> parts, int64_t cols, DType dtype) {
  const Operand& first = parts.front();
  const Producer one = dequantize(program, "dequantize", first, dtype);
  Arguments<ListedCodesParams> args;
  std::memcpy(&args->common, one.arguments.bytes.data(), sizeof(DequantizeParams));
  args->rows = Divisor::of(std::max<int64_t>(one.rows, 1));
  bool aligned = true;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Operand& part = parts[i];
    ensure(part.data.has_contiguous_rows() && part.data.strides == first.data.strides &&
               part.scale_inv.strides == first.scale_inv.strides,
           "listed codes are laid out alike");
    const bool has_blocks = part.blocks != Blocks::kNone;
    args.bind(args->codes.data[i], part.data);
    args.bind(args->block_scales.data[i], has_blocks ? part.scale_inv : Tensor{});
    args.bind(args->factors.data[i], has_blocks ? part.amax : part.scale_inv);
    aligned = aligned && part.data.row_alignment() >= first.data.row_alignment();
  }
  return {
      .rows = std::ssize(parts) * one.rows,
      .cols = cols,
      .dtype = dtype,
      .arguments = args,
      .cpu =
          [of_one = one.cpu](const void* params, Run run) {
            const auto& p = *static_cast<const ListedCodesParams*>(params);
            const int row = static_cast<int>(run.row);
            const DequantizeParams matrix = p.of(p.rows.quotient(row));
            run.row = p.rows.remainder(row);
            of_one(&matrix, run);
          },
      .file = "ops/grouped/listed_codes.cu",
      .template_prefix = format("ng::ListedCodes<{}, {}", kernel_type(first.data), kernel_name(first.blocks)),
      .aligned = one.aligned && aligned};
}

GroupedOperand group_listed(Program& program, std::span<const Operand> parts, const Quantizer& quantizer,
                            const Groups& groups, int64_t cols, bool columnwise) {
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  const GroupedTensor room =
      lay_out(temporary, quantizer, groups, cols, {.rowwise = !columnwise, .columnwise = columnwise});
  GroupedOperand result = columnwise ? room.columnwise() : room.rowwise();
  Operand& whole = result.operand;
  const int axis = columnwise ? 1 : 0;
  if (whole.blocks == Blocks::kNone) {
    whole.scale_inv = stack_numbers(program, each(parts, &Operand::scale_inv));
  } else {
    stack_along(program, each(parts, &Operand::scale_inv), whole.scale_inv, axis);
  }
  whole.amax = stack_numbers(program, each(parts, &Operand::amax));
  whole.padded = columnwise;
  if (columnwise || whole.blocks == Blocks::kMx || whole.blocks == Blocks::kNvfp4) {
    stack_along(program, each(parts, &Operand::data), whole.data, axis);
  } else {
    result.parts = each(parts, &Operand::data);
  }
  return result;
}

Tensor stack_numbers(Program& program, std::span<const Tensor> numbers) {
  if (!numbers.front()) return {};
  std::vector<Tensor> matrices(numbers.begin(), numbers.end());
  for (Tensor& matrix : matrices) matrix.shape = matrix.strides = {1, 1};
  Tensor vector = program.temporary(numbers.front().dtype, {std::ssize(numbers)});
  stack(program, matrices, vector.view({vector.numel(), 1, 1}));
  return vector;
}

}  // namespace ng::ops

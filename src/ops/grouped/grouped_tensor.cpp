#include "ops/grouped/grouped_tensor.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "runtime/cpu/convert.h"

namespace ng::ops {
namespace {

void listed_rows_cpu(const ListedRowsParams& p, const Run& run) {
  const int row = static_cast<int>(run.row);
  cpu::load(p.list.data[p.rows.quotient(row)], p.dtype, p.rows.remainder(row) * p.stride + run.col, run.count,
            run.values[0]);
}

auto laying_out(const Quantizer& quantizer, const Groups& groups, int64_t cols, GroupedTensor& result) {
  return [&, cols](const Allocator& allocate) {
    result = lay_out(allocate, quantizer, groups, cols, {.rowwise = true, .columnwise = true});
  };
}

}  // namespace

DType PerGroup::check(std::string_view op, std::string_view name, int64_t groups, const Dims& shape,
                      bool outputs) const {
  if (stacked) {
    Dims whole = shape;
    whole.insert(whole.begin(), groups);
    Check(op, name, stacked).wide().shape(whole);
    if (outputs) Check(op, name, stacked).writable();
    return stacked.dtype;
  }
  require(count() == groups, "{}: {} has {} tensors, but there are {} groups. Pass one for each.", op, name,
          count(), groups);
  require(groups <= kMostListed, "{}: {} has {} tensors, but the limit is {}. Stack them in one.", op, name,
          groups, kMostListed);
  const auto first = std::ranges::find_if(parts, &Tensor::operator bool);
  const DType dtype = first == parts.end() ? DType::kFloat32 : first->dtype;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string indexed = format("{}[{}]", name, i);
    const Check part(op, indexed, parts[i]);
    (outputs ? part.writable() : part.present()).wide().dtype(dtype).shape(shape);
  }
  return dtype;
}

void GroupedOperand::keep(Program& program) const {
  operand.keep(program);
  groups.keep(program);
  for (const Tensor& part : parts) program.keep(part);
}

Dims grouped_codes_shape(Blocks blocks, const Groups& groups, int64_t cols, bool columnwise) {
  return columnwise ? codes_shape(blocks, cols, groups.padded_rows())
                    : codes_shape(blocks, groups.rows, cols);
}

Dims grouped_scales_shape(Blocks blocks, const Groups& groups, int64_t cols, bool columnwise) {
  if (columnwise) return scales_shape(blocks, cols, groups.padded_rows());
  return scales_shape(blocks, block_height(blocks) > 1 ? groups.padded_rows() : groups.rows, cols);
}

GroupSteps steps_of_codes(const Operand& operand, bool columnwise) {
  const Tensor& data = operand.data;
  if (columnwise && operand.padded)
    return {.tile = kGroupTile / codes_per_byte(operand.blocks) * data.stride(1) * size_of(data.dtype)};
  return {.row = data.stride(columnwise ? 1 : 0) * size_of(data.dtype)};
}

GroupSteps steps_of_scales(const Operand& operand, bool columnwise) {
  const Tensor& scales = operand.scale_inv;
  const int64_t step = scales.stride(columnwise ? 1 : 0) * size_of(scales.dtype);
  if (columnwise) return {.tile = kGroupTile / block_length(operand.blocks) * step};
  return block_height(operand.blocks) > 1 ? GroupSteps{.tile = step} : GroupSteps{.row = step};
}

GroupedTensor lay_out(const Allocator& allocate, const Quantizer& quantizer, const Groups& groups,
                      int64_t cols, const Usage& usage) {
  const Blocks blocks = quantizer.blocks();
  const auto per_group_if = [&](bool needed) {
    return needed ? allocate(DType::kFloat32, {groups.count}) : Tensor{};
  };
  Quantized forms{.scale = per_group_if(blocks == Blocks::kNone)};
  const Tensor scale_inv = per_group_if(blocks == Blocks::kNone);
  forms.amax = per_group_if(blocks == Blocks::kNvfp4);
  const auto operand = [&](const Tensor& amax, bool columnwise) {
    const Dims shape = grouped_codes_shape(blocks, groups, cols, columnwise);
    const int64_t lines = !columnwise && block_height(blocks) > 1 ? groups.padded_rows() : shape[0];
    const int64_t length = columnwise ? groups.padded_rows() : cols;
    return Operand{
        .data = allocate(quantizer.code_dtype(), shape.with_last(round_up(shape[1], kFp8Padding)))
                    .slice(1, 0, shape[1]),
        .scale_inv = scale_inv ? scale_inv : lay_out_scales(allocate, blocks, lines, length, columnwise),
        .padded = true,
        .blocks = blocks,
        .power_of_two = quantizer.power_of_two,
        .amax = amax};
  };
  if (usage.rowwise) forms.rowwise = operand(forms.amax, false);
  if (usage.columnwise)
    forms.columnwise = operand(quantizer.hadamard ? per_group_if(true) : forms.amax, true);
  return {groups, forms};
}

int64_t storage_bytes(const Quantizer& quantizer, const Groups& groups, int64_t cols) {
  GroupedTensor unused;
  return bytes_taken_by(laying_out(quantizer, groups, cols, unused));
}

GroupedTensor stored(const Tensor& storage, const Quantizer& quantizer, const Groups& groups, int64_t cols) {
  GroupedTensor result;
  carve(storage, laying_out(quantizer, groups, cols, result));
  return result;
}

std::vector<Tensor> with_one_stride(Program& program, const std::vector<Tensor>& parts) {
  const bool alike = std::ranges::all_of(parts, [&](const Tensor& part) {
    return part.has_contiguous_rows() && part.strides == parts.front().strides;
  });
  std::vector<Tensor> matrices;
  matrices.reserve(parts.size());
  for (const Tensor& part : parts)
    matrices.push_back(as_matrix(program, alike ? part : dense(program, part)));
  return matrices;
}

Producer stacked_rows(Program& program, const PerGroup& matrices, DType dtype) {
  if (matrices.stacked) return identity(program, as_matrix(program, matrices.stacked), dtype);
  const std::vector<Tensor> parts = with_one_stride(program, matrices.parts);
  const Tensor& first = parts.front();
  Arguments<ListedRowsParams> args;
  args->rows = Divisor::of(first.rows());
  args->stride = first.stride(0);
  args->dtype = first.dtype;
  for (size_t i = 0; i < parts.size(); ++i) args.bind(args->list.data[i], parts[i]);
  Producer producer{.rows = matrices.count() * first.rows(),
                    .cols = first.cols(),
                    .dtype = dtype,
                    .file = "ops/grouped/listed_rows.cu",
                    .template_prefix = format("ng::ListedRows<{}", kernel_type(first)),
                    .aligned = std::ranges::all_of(parts, &Tensor::has_aligned_rows)};
  producer.bind(args, listed_rows_cpu);
  return producer;
}

}  // namespace ng::ops

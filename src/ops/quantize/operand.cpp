#include "ops/quantize/operand.h"

#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/custom/custom.h"

namespace ng::ops {
namespace {

const Usage& both_orientations() {
  static const Usage kBoth{.rowwise = true, .columnwise = true};
  return kBoth;
}

int64_t room_for(DType dtype, const Dims& shape) {
  return round_up(shape.product() * size_of(dtype), Program::kArenaAlignment);
}

void check_storage(const Tensor& storage, int64_t bytes) {
  Check("quantize", "storage", storage).dtype(DType::kUInt8).shape({bytes}).contiguous();
}

Quantized unquantized(Program& program, const Producer& producer, const Quantizer& quantizer,
                      const Usage& usage) {
  Tensor plain = usage.plain;
  Tensor matrix = plain ? plain.view({producer.rows, producer.cols}) : Tensor{};
  if (!plain && producer.source && producer.source.dtype == producer.dtype) {
    matrix = producer.source;
  } else if (!plain && (usage.rowwise || usage.columnwise)) {
    plain = matrix = program.temporary(producer.dtype, {producer.rows, producer.cols});
  }
  write(program, producer, quantizer,
        {.plain = plain, .column_sums = usage.column_sums, .groups = usage.groups});
  return matrix ? Quantized{{matrix}, {matrix.transposed()}} : Quantized{};
}

}  // namespace

void Operand::check(std::string_view op, std::string_view name) const {
  const std::string scales_name = format("{}'s scale_inv", name);
  const std::string amax_name = format("{}'s amax", name);
  Check(op, name, data).present().min_rank(1);
  if (blocks == Blocks::kNvfp4) {
    Check(op, name, data).dtype(DType::kUInt8);
    require(length() % kStrip == 0,
            "{}: {} has shape {}. Pass whole blocks, which are 8 bytes of a row each.", op, name, data.shape);
    Check(op, amax_name, amax).present().scalar();
  } else {
    Check(op, name, data).fp8();
    require(!amax, "{}: {} is set, but only NVFP4 has one. Leave it out.", op, amax_name);
  }
  const Check scales(op, scales_name, scale_inv);
  if (blocks == Blocks::kNone) {
    scales.present().scalar();
  } else {
    scales.present().dtype(scale_dtype(blocks)).shape(scales_shape(blocks, data.rows(), length()));
  }
}

Operand Operand::in_runs(Program& program) const {
  if (blocks != Blocks::kFp8Squares) return *this;
  Tensor repeated = scale_inv;
  repeated.shape = {scale_inv.cols(), scale_inv.rows(), block_height(blocks)};
  repeated.strides = {scale_inv.stride(1), scale_inv.stride(0), 0};
  Operand result = *this;
  result.blocks = Blocks::kFp8Runs;
  result.scale_inv = dense(program, repeated)
                         .view({scale_inv.cols(), scale_inv.rows() * block_height(blocks)})
                         .transposed()
                         .slice(0, 0, data.rows());
  return result;
}

Operand Operand::rows(Program& program, int64_t begin, int64_t count) const {
  Operand result = begin % block_height(blocks) == 0 ? *this : in_runs(program);
  result.data = data.slice(0, begin, count);
  const int height = block_height(result.blocks);
  if (blocks != Blocks::kNone)
    result.scale_inv = result.scale_inv.slice(0, begin / height, ceil_div(count, height));
  if (blocks != Blocks::kNone && begin % kBlockRowPadding != 0 && count % kBlockRowPadding != 0)
    result.padded = false;  // Rounding these rows up could pass the end of the memory.
  return result;
}

void Operand::keep(Program& program) const {
  for (const Tensor& tensor : {data, scale_inv, amax}) program.keep(tensor);
}

void Quantized::keep_scale(Program& program) const {
  program.keep(scale);
  program.keep(amax);
}

Tensor lay_out_scales(const Allocator& allocate, Blocks blocks, int64_t rows, int64_t cols, bool columnwise) {
  const Dims shape = scales_shape(blocks, rows, cols);
  const DType dtype = scale_dtype(blocks);
  // Tiles are written row by row, so a column's scales come too far apart to fill a sector before L2 evicts
  // it.
  if (blocks == Blocks::kFp8Runs || (columnwise && blocks == Blocks::kMx))
    return allocate(dtype, {shape[1], round_up(rows, kBlockRowPadding)}).transposed().slice(0, 0, rows);
  return allocate(dtype, {shape[0], round_up(shape[1], 4)}).slice(1, 0, shape[1]);
}

Quantized lay_out(const Allocator& allocate, const Quantizer& quantizer, int64_t rows, int64_t cols,
                  const Usage& usage) {
  const Blocks blocks = quantizer.blocks();
  const auto scalar_if = [&](bool needed) { return needed ? allocate(DType::kFloat32, {1}) : Tensor{}; };
  Quantized result{.scale = scalar_if(blocks == Blocks::kNone)};
  const Tensor scale_inv = scalar_if(blocks == Blocks::kNone);
  result.amax = scalar_if(blocks == Blocks::kNvfp4);
  const auto operand = [&](int64_t height, int64_t width, const Tensor& amax, bool columnwise) {
    const int64_t bytes = codes_shape(blocks, height, width)[1];
    const Tensor whole =
        allocate(quantizer.code_dtype(), {round_up(height, kFp8Padding), round_up(bytes, kFp8Padding)});
    return Operand{
        .data = whole.slice(0, 0, height).slice(1, 0, bytes),
        .scale_inv = scale_inv ? scale_inv : lay_out_scales(allocate, blocks, height, width, columnwise),
        .padded = true,
        .blocks = blocks,
        .power_of_two = quantizer.power_of_two,
        .amax = amax};
  };
  if (usage.rowwise) result.rowwise = operand(rows, cols, result.amax, false);
  if (usage.columnwise)
    result.columnwise = operand(cols, rows, quantizer.hadamard ? scalar_if(true) : result.amax, true);
  return result;
}

void quantize_into(Program& program, const Producer& producer, const Quantizer& quantizer,
                   const Quantized& result, const Usage& usage) {
  const Operand& either = result.rowwise ? result.rowwise : result.columnwise;
  Outputs outputs{.plain = usage.plain,
                  .rowwise = result.rowwise.data,
                  .columnwise = result.columnwise.data,
                  .padded = either.padded,
                  .column_sums = usage.column_sums,
                  .groups = usage.groups};
  if (quantizer.blocks() == Blocks::kNone) {
    outputs.scale = result.scale;
    outputs.scale_inv = either.scale_inv;
  } else {
    outputs.rowwise_scales = result.rowwise.scale_inv;
    outputs.columnwise_scales = result.columnwise.scale_inv;
  }
  Quantizer bound = quantizer;
  const auto bind = [&](Tensor& own, const Tensor& place) {
    if (!place) return;
    if (quantizer.knows_amax) copy(program, own.view({place.numel()}), place.view({place.numel()}));
    own = place;
  };
  bind(bound.amax, result.amax);
  if (quantizer.hadamard) bind(bound.hadamard_amax, result.columnwise.amax);
  write(program, producer, bound, outputs);
}

Quantized quantize(Program& program, const Producer& producer, const Quantizer& quantizer,
                   const Usage& usage) {
  if (quantizer.custom) return quantize_custom(program, producer, quantizer.custom, usage);
  if (quantizer.scaling == Scaling::kNone) return unquantized(program, producer, quantizer, usage);
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  Quantized result = usage.storage ? stored(usage.storage, quantizer, producer.rows, producer.cols)
                                   : lay_out(temporary, quantizer, producer.rows, producer.cols, usage);
  quantize_into(program, producer, quantizer, result, usage);
  return result;
}

int64_t bytes_taken_by(const std::function<void(const Allocator&)>& place) {
  int64_t bytes = 0;
  place([&](DType dtype, const Dims& shape) {
    bytes += room_for(dtype, shape);
    return Tensor::stand_in(dtype, shape);
  });
  return bytes;
}

void carve(const Tensor& storage, const std::function<void(const Allocator&)>& place) {
  check_storage(storage, bytes_taken_by(place));
  int64_t used = 0;
  place([&](DType dtype, const Dims& shape) {
    return storage.overlay(std::exchange(used, used + room_for(dtype, shape)), dtype, shape);
  });
}

int64_t storage_bytes(const Quantizer& quantizer, int64_t rows, int64_t cols) {
  if (quantizer.custom) return custom_storage_bytes(rows, cols);
  return bytes_taken_by(
      [&](const Allocator& allocate) { lay_out(allocate, quantizer, rows, cols, both_orientations()); });
}

Quantized stored(const Tensor& storage, const Quantizer& quantizer, int64_t rows, int64_t cols) {
  if (quantizer.custom) {
    check_storage(storage, custom_storage_bytes(rows, cols));
    return stored_custom(storage, rows, cols);
  }
  Quantized result;
  carve(storage, [&](const Allocator& allocate) {
    result = lay_out(allocate, quantizer, rows, cols, both_orientations());
  });
  return result;
}

Quantizer repeating(const Quantizer& quantizer, const Quantized& earlier) {
  if (quantizer.scaling == Scaling::kNone) return {.custom = quantizer.custom};
  if (quantizer.blocks() == Blocks::kNone)
    return {.scaling = Scaling::kDelayed, .format = quantizer.format, .scale = earlier.scale};
  Quantizer again = quantizer;
  again.knows_amax = earlier.amax && !quantizer.hadamard;  // The transform's was not measured.
  again.amax = again.knows_amax ? earlier.amax : Tensor{};
  return again;
}

}  // namespace ng::ops

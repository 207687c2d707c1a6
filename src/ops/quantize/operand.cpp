#include "ops/quantize/operand.h"

#include <utility>

#include "core/checks.h"

namespace ng::ops {
namespace {

using Allocator = std::function<Tensor(DType, const Dims&)>;

Quantized lay_out(const Allocator& allocate, DType format, int64_t rows, int64_t cols, bool rowwise,
                  bool columnwise) {
  Quantized result{.scale = allocate(DType::kFloat32, {1})};
  const Tensor scale_inv = allocate(DType::kFloat32, {1});
  const auto operand = [&](int64_t height, int64_t width) {
    const Tensor whole = allocate(format, {round_up(height, kFp8Padding), round_up(width, kFp8Padding)});
    return Operand{whole.slice(0, 0, height).slice(1, 0, width), scale_inv, true};
  };
  if (rowwise) result.rowwise = operand(rows, cols);
  if (columnwise) result.columnwise = operand(cols, rows);
  return result;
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
  write(program, producer, quantizer, {.plain = plain, .column_sums = usage.column_sums});
  return matrix ? Quantized{{matrix}, {matrix.transposed()}} : Quantized{};
}

}  // namespace

void Operand::keep(Program& program) const {
  program.keep(data);
  program.keep(scale_inv);
}

Quantized quantize(Program& program, const Producer& producer, const Quantizer& quantizer,
                   const Usage& usage) {
  if (quantizer.scaling == Scaling::kNone) return unquantized(program, producer, quantizer, usage);
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  Quantized result = usage.storage ? stored(usage.storage, quantizer.format, producer.rows, producer.cols)
                                   : lay_out(temporary, quantizer.format, producer.rows, producer.cols,
                                             usage.rowwise, usage.columnwise);
  write(program, producer, quantizer,
        {.plain = usage.plain,
         .rowwise = result.rowwise.data,
         .columnwise = result.columnwise.data,
         .padded = true,
         .scale = result.scale,
         .scale_inv = result.rowwise ? result.rowwise.scale_inv : result.columnwise.scale_inv,
         .column_sums = usage.column_sums});
  return result;
}

int64_t storage_bytes(int64_t rows, int64_t cols) {
  return 2 * (Program::kArenaAlignment + round_up(rows, kFp8Padding) * round_up(cols, kFp8Padding));
}

Quantized stored(const Tensor& storage, DType format, int64_t rows, int64_t cols) {
  Check("quantize", "storage", storage).dtype(DType::kUInt8).shape({storage_bytes(rows, cols)}).contiguous();
  int64_t used = 0;
  const auto carve = [&](DType dtype, const Dims& shape) {
    const int64_t bytes = round_up(shape.product() * size_of(dtype), Program::kArenaAlignment);
    return storage.overlay(std::exchange(used, used + bytes), dtype, shape);
  };
  return lay_out(carve, format, rows, cols, true, true);
}

Quantizer repeating(const Quantizer& quantizer, const Quantized& earlier) {
  if (quantizer.scaling == Scaling::kNone) return {};
  return {.scaling = Scaling::kDelayed, .format = quantizer.format, .scale = earlier.scale};
}

}  // namespace ng::ops

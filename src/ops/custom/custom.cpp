#include "ops/custom/custom.h"

#include <algorithm>

#include "ops/copy/copy.h"
#include "ops/quantize/dequantize.h"

namespace ng::ops {
namespace {

int64_t matrix_bytes(int64_t rows, int64_t cols) {
  return round_up(rows * cols * size_of(DType::kFloat32), Program::kArenaAlignment);
}

Operand widened(Program& program, std::string_view op, const Operand& operand, int64_t length) {
  if (!operand.is_quantized()) return {cast(program, operand.data, DType::kFloat32)};
  return {materialize(program, dequantize(program, op, operand, DType::kFloat32)).slice(1, 0, length)};
}

}  // namespace

int64_t custom_storage_bytes(int64_t rows, int64_t cols) { return 2 * matrix_bytes(rows, cols); }

Quantized stored_custom(const Tensor& storage, int64_t rows, int64_t cols) {
  return {{storage.overlay(0, DType::kFloat32, {rows, cols})},
          {storage.overlay(matrix_bytes(rows, cols), DType::kFloat32, {rows, cols}).transposed()}};
}

Quantized quantize_custom(Program& program, const Producer& producer, const CustomQuantizer& function,
                          const Usage& usage) {
  const Dims shape{producer.rows, producer.cols};
  Quantized result = usage.storage ? stored_custom(usage.storage, shape[0], shape[1]) : Quantized{};
  if (!usage.storage && usage.rowwise) result.rowwise.data = program.temporary(DType::kFloat32, shape);
  if (!usage.storage && usage.columnwise)
    result.columnwise.data = program.temporary(DType::kFloat32, shape).transposed();
  const bool wanted = (result.rowwise || result.columnwise) && shape.product() > 0;

  // As with our own formats, a matrix in memory is quantized as it is, and not converted first.
  Producer exact = producer;
  if (producer.source && !usage.plain) exact.dtype = producer.source.dtype;
  const Quantized plain = quantize(
      program, exact, {}, {.rowwise = wanted, .plain = usage.plain, .column_sums = usage.column_sums});
  if (!wanted) return result;

  Arguments<CustomMatrices> args;
  args->rows = producer.rows;
  args->cols = producer.cols;
  args.bind(args->values, dense(program, plain.rowwise.data));
  args.bind(args->rowwise, result.rowwise.data);
  if (result.columnwise) args.bind(args->columnwise, result.columnwise.data.transposed());
  program.call(args, [function, target = program.target()](const CustomMatrices& matrices) {
    function(target, matrices);
  });
  return result;
}

void gemm_mixed(Program& program, std::string_view op, const Operand& a, const Operand& b, const Tensor& out,
                const GemmOptions& options) {
  if (a.is_quantized() ? b.is_quantized() : a.data.dtype == b.data.dtype)
    return gemm(program, op, a, b, out, options);
  const int64_t length = std::min(a.length(), b.length());  // NVFP4's is rounded up to whole blocks.
  const Operand wide_a = widened(program, op, a, length);
  gemm(program, op, wide_a, widened(program, op, b, length), out, options);
}

}  // namespace ng::ops

#include "layers/stored_matrix.h"

#include <utility>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/quantize/dequantize.h"

namespace ng::layers {
namespace {

DType stored_dtype(DType dtype) { return size_of(dtype) == 1 ? DType::kUInt8 : dtype; }

ops::Operand read_lines(std::string_view op, const ops::Quantizer& quantizer,
                        const StoredMatrix::Lines& lines, int64_t count, int64_t length, bool columnwise) {
  if (!lines.data) return {};
  const Blocks blocks = quantizer.blocks();
  const Dims shape = ops::codes_shape(blocks, count, length);
  Check(op, "the quantized data", lines.data).dtype(DType::kUInt8).shape(shape).contiguous();
  ops::Operand operand{.data = retyped(lines.data, quantizer.code_dtype()),
                       .scale_inv = stored_scales(op, lines.scale_inv, blocks, count, length, columnwise),
                       .blocks = blocks,
                       .power_of_two = quantizer.power_of_two,
                       .amax = lines.amax};
  operand.check(op, "the quantized data");
  return operand;
}

}  // namespace

Tensor retyped(Tensor bytes, DType dtype) {
  if (size_of(bytes.dtype) == size_of(dtype)) bytes.dtype = dtype;
  return bytes;
}

Tensor stored_scales(std::string_view op, const Tensor& allocation, Blocks blocks, int64_t rows, int64_t cols,
                     bool columnwise) {
  const auto take = [&](DType dtype, const Dims& shape) {
    Check(op, "scale_inv", allocation).present().dtype(stored_dtype(dtype)).shape(shape).contiguous();
    return retyped(allocation, dtype).view(shape);
  };
  return blocks == Blocks::kNone ? take(DType::kFloat32, {1})
                                 : ops::lay_out_scales(take, blocks, rows, cols, columnwise);
}

StoredMatrix::StoredMatrix(std::string op, const ops::Quantizer& quantizer, int64_t rows, int64_t cols,
                           const Lines& rowwise, const Lines& columnwise, const Tensor& scale)
    : op_(std::move(op)),
      quantizer_(quantizer),
      rows_(rows),
      cols_(cols),
      codes_{.rowwise = read_lines(op_, quantizer, rowwise, rows, cols, false),
             .columnwise = read_lines(op_, quantizer, columnwise, cols, rows, true),
             .scale = scale,
             .amax = rowwise.data ? rowwise.amax : columnwise.amax} {
  ensure(codes_.rowwise || codes_.columnwise, "a stored matrix has codes");
  if (quantizer.blocks() == Blocks::kNone) Check(op_, "scale", scale).present().scalar();
  quantizer_.stochastic = false;  // Its values have been rounded.
}

bool StoredMatrix::has_format_of(const ops::Quantizer& other) const {
  return other.scaling != ops::Scaling::kNone && other.blocks() == quantizer_.blocks() &&
         other.format == quantizer_.format && other.square == quantizer_.square && !quantizer_.hadamard;
}

StoredMatrix StoredMatrix::transposed() const {
  StoredMatrix result = *this;
  std::swap(result.rows_, result.cols_);
  std::swap(result.codes_.rowwise, result.codes_.columnwise);
  return result;
}

ops::Producer StoredMatrix::values(Program& program, DType dtype) const {
  if (!codes_.rowwise) {
    if (quantizer_.hadamard) {
      fail(Fault::kUnsupported,
           "{}: the columnwise codes hold a Hadamard transform of the values, which only a product undoes. "
           "Read "
           "the rowwise codes, or pass with_rht=False.",
           op_);
    }
    return ops::identity(program,
                         ops::materialize(program, transposed().values(program, dtype)).transposed());
  }
  ops::Producer whole_blocks = ops::dequantize(program, op_, codes_.rowwise, dtype);
  if (whole_blocks.cols == cols_) return whole_blocks;
  return ops::identity(program, ops::materialize(program, whole_blocks).slice(1, 0, cols_));
}

ops::Operand StoredMatrix::columnwise(Program& program) const {
  if (codes_.columnwise) return codes_.columnwise;
  return ops::quantize(program, values(program, DType::kFloat32), repeating(), {.columnwise = true})
      .columnwise;
}

void StoredMatrix::keep(Program& program) const {
  codes_.rowwise.keep(program);
  codes_.columnwise.keep(program);
  codes_.keep_scale(program);
}

void plan_store(Pass& pass, const ops::Producer& values, const ops::Quantizer& quantizer,
                const ops::Usage& usage) {
  Program& program = pass.program;
  const Blocks blocks = quantizer.blocks();
  const auto result = [&](DType dtype, const Dims& shape) {
    Tensor tensor = program.temporary(dtype, shape);
    pass.add_result(retyped(tensor, stored_dtype(dtype)));
    return tensor;
  };
  const auto lines = [&](int64_t rows, int64_t cols, bool columnwise) {
    const auto scales = [&](DType dtype, const Dims& shape) {
      Tensor tensor = result(dtype, shape);
      const bool has_padding = shape.product() > ops::scales_shape(blocks, rows, cols).product();
      if (has_padding) ops::fill_zero(program, tensor);
      return tensor;
    };
    return ops::Operand{.data = result(quantizer.code_dtype(), ops::codes_shape(blocks, rows, cols)),
                        .scale_inv = blocks == Blocks::kNone
                                         ? result(DType::kFloat32, {1})
                                         : ops::lay_out_scales(scales, blocks, rows, cols, columnwise),
                        .blocks = blocks,
                        .amax = blocks == Blocks::kNvfp4 ? result(DType::kFloat32, {1}) : Tensor{}};
  };
  ops::Quantized codes;
  if (usage.rowwise) codes.rowwise = lines(values.rows, values.cols, false);
  if (usage.columnwise) codes.columnwise = lines(values.cols, values.rows, true);
  if (blocks == Blocks::kNone) codes.scale = result(DType::kFloat32, {1});
  const bool transformed = quantizer.hadamard && usage.columnwise;
  codes.amax = usage.rowwise ? codes.rowwise.amax : codes.columnwise.amax;
  if (transformed && !usage.rowwise) codes.amax = program.temporary(DType::kFloat32, {1});
  ops::quantize_into(program, values, quantizer, codes);

  // Each orientation has its own copy of a number that they share, so that either can be dropped.
  if (!usage.rowwise || !usage.columnwise) return;
  if (blocks == Blocks::kNone) ops::copy(program, codes.rowwise.scale_inv, codes.columnwise.scale_inv);
  if (blocks == Blocks::kNvfp4 && !transformed) ops::copy(program, codes.amax, codes.columnwise.amax);
}

}  // namespace ng::layers

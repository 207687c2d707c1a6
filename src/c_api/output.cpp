#include "c_api/output.h"

#include <array>
#include <cmath>

#include "ops/copy/copy.h"

namespace ng::c_api {
namespace {

static_assert(NG_FP8_PADDING == ops::kFp8Padding);

// All but the format, which the outputs give.
ops::Quantizer read_quantizer(Call& call, const std::string& name, const ng_quantizer* pointer) {
  constexpr std::array kScalings{ops::Scaling::kNone, ops::Scaling::kDelayed, ops::Scaling::kCurrent};
  const char* op = call.op();
  const ng_quantizer given = call.read_optional(name, pointer);
  const int32_t scaling = call.choice(name + ".scaling", given.scaling, "NG_SCALING_", NG_SCALING_CURRENT);
  ops::Quantizer quantizer{.scaling = kScalings.at(scaling),
                           .power_of_two = call.flag(name + ".power_of_two", given.power_of_two),
                           .amax_epsilon = static_cast<float>(given.amax_epsilon),
                           .scale = call.optional_input(name + ".scale", given.scale),
                           .amax = call.optional_output(name + ".amax", given.amax)};
  Check(op, name + ".scale", quantizer.scale).scalar();
  Check(op, name + ".amax", quantizer.amax).scalar();
  if (scaling == NG_SCALING_DELAYED) {
    require(given.scale != nullptr, "{}: {}.scale is NULL, but delayed scaling reads it. Pass one float32.",
            op, name);
  } else {
    require(given.scale == nullptr, "{}: {}.scale is set, but only delayed scaling reads it. Pass NULL.", op,
            name);
  }
  require(quantizer.amax_epsilon >= 0 && std::isfinite(quantizer.amax_epsilon),
          "{}: {}.amax_epsilon is {}. Pass a finite number, 0 or more.", op, name, given.amax_epsilon);
  require(scaling == NG_SCALING_CURRENT || (given.power_of_two == 0 && given.amax_epsilon == 0),
          "{}: {} has power_of_two {} and amax_epsilon {}, which only current scaling uses. Leave them zero.",
          op, name, given.power_of_two, given.amax_epsilon);
  return quantizer;
}

int64_t stored_length(const ops::Outputs& outputs, int64_t length) {
  return outputs.padded ? round_up(length, ops::kFp8Padding) : length;
}

// Checks each tensor on its own.
ops::Outputs read_outputs(Call& call, const ops::Producer& producer, const Dims& shape, std::string_view name,
                          const ng_output& given) {
  const auto member = [&](const char* field) { return format("{}.{}", name, field); };
  const auto declare = [&](const char* field, const DLTensor* pointer, auto check) {
    const std::string full_name = member(field);
    Tensor tensor = call.optional_output(full_name, pointer);
    check(Check(call.op(), full_name, tensor));
    return tensor;
  };
  ops::Outputs out{.padded = call.flag(member("padded"), given.padded)};
  const Dims rowwise = out.padded ? Dims{producer.rows, stored_length(out, producer.cols)} : shape;
  const Dims columnwise{producer.cols, stored_length(out, producer.rows)};
  out.plain = declare("plain", given.plain, [&](const Check& c) { c.dtype(producer.dtype).shape(shape); });
  out.rowwise = declare("rowwise", given.rowwise, [&](const Check& c) { c.fp8().shape(rowwise); });
  out.columnwise = declare("columnwise", given.columnwise, [&](const Check& c) {
    c.fp8().shape(columnwise);
    if (out.rowwise) c.dtype(out.rowwise.dtype);
  });
  out.scale = declare("scale", given.scale, [](const Check& c) { c.scalar(); });
  out.scale_inv = declare("scale_inv", given.scale_inv, [](const Check& c) { c.scalar(); });
  out.column_sums =
      declare("column_sums", given.column_sums, [&](const Check& c) { c.wide().shape({producer.cols}); });
  return out;
}

void check_agreement(const char* op, std::string_view name, const ops::Quantizer& quantizer,
                     const ops::Outputs& out) {
  const bool fp8 = out.rowwise || out.columnwise;
  if (quantizer.scaling == ops::Scaling::kNone) {
    require(!fp8 && !out.scale && !out.scale_inv && !out.padded,
            "{}: {} sets rowwise, columnwise, scale, scale_inv or padded, but has no scaling. Give it a "
            "quantizer with delayed or current scaling.",
            op, name);
    require(out.plain || out.column_sums || quantizer.amax,
            "{}: {} asks for nothing. Set plain, rowwise, columnwise, column_sums or its quantizer's amax.",
            op, name);
    return;
  }
  require(fp8, "{}: {} has a scaling, but no FP8 tensor. Set rowwise or columnwise, or use NG_SCALING_NONE.",
          op, name);
  require(
      quantizer.scaling == ops::Scaling::kDelayed || out.scale || out.scale_inv,
      "{}: {}.scale_inv is NULL, so the scale that current scaling finds would be lost. Pass one float32.",
      op, name);
}

// Lets `write` fill the first `used` columns of `destination`, seen as [height, width] with contiguous rows.
void write_columns(Program& program, const Tensor& destination, int64_t height, int64_t width, int64_t used,
                   const std::function<void(const Tensor&)>& write) {
  if (!destination) return write(destination);
  const std::optional<Tensor> view = destination.try_view({height, width});
  const Tensor matrix = view ? *view : program.temporary(destination.dtype, {height, width});
  ops::write_matrix(program, matrix, [&](const Tensor& whole) { write(whole.slice(1, 0, used)); });
  if (!view) ops::copy(program, matrix.view(destination.shape), destination);
}

}  // namespace

void write_output(Call& call, const ops::Producer& producer, const Dims& shape, std::string_view name,
                  const ng_output* output) {
  const ng_output given = call.read(name, output);
  ops::Quantizer quantizer = read_quantizer(call, format("{}.quantizer", name), given.quantizer);
  const ops::Outputs out = read_outputs(call, producer, shape, name, given);
  check_agreement(call.op(), name, quantizer, out);
  if (out.rowwise || out.columnwise) quantizer.format = (out.rowwise ? out.rowwise : out.columnwise).dtype;

  Program& program = call.program();
  const int64_t rows = producer.rows;
  const int64_t cols = producer.cols;
  write_columns(program, out.plain, rows, cols, cols, [&](const Tensor& plain) {
    write_columns(program, out.rowwise, rows, stored_length(out, cols), cols, [&](const Tensor& rowwise) {
      write_columns(program, out.columnwise, cols, stored_length(out, rows), rows,
                    [&](const Tensor& columnwise) {
                      ops::Outputs matrices = out;
                      matrices.plain = plain;
                      matrices.rowwise = rowwise;
                      matrices.columnwise = columnwise;
                      ops::write(program, producer, quantizer, matrices);
                    });
    });
  });
}

ops::Operand read_operand(Call& call, std::string_view name, const ng_operand* operand) {
  const ng_operand given = call.read(name, operand);
  return {call.input(format("{}.data", name), given.data),
          call.optional_input(format("{}.scale_inv", name), given.scale_inv)};
}

}  // namespace ng::c_api

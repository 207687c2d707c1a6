#include "c_api/output.h"

#include <array>
#include <cmath>

#include "ops/copy/copy.h"
#include "ops/grouped/grouped_tensor.h"

namespace ng::c_api {
namespace {

static_assert(NG_FP8_PADDING == ops::kFp8Padding);

// In the order of the NG_SCALING_* constants.
constexpr std::array kScalings{ops::Scaling::kNone,  ops::Scaling::kDelayed, ops::Scaling::kCurrent,
                               ops::Scaling::kBlock, ops::Scaling::kMx,      ops::Scaling::kNvfp4};

ops::Scaling read_scaling(const Call& call, std::string_view name, ng_scaling scaling) {
  return kScalings.at(call.choice(format("{}.scaling", name), scaling, "NG_SCALING_", NG_SCALING_NVFP4));
}

// Refuses a member that is set, though only `users` have a use for it.
void refuse_unused(const char* op, std::string_view name, const char* member, bool unused,
                   const char* users) {
  require(!unused, "{}: {}.{} is set, but it is only for {}. Leave it zero.", op, name, member, users);
}

void check_options(const char* op, const std::string& name, const ops::Quantizer& quantizer) {
  using enum ops::Scaling;
  const ops::Scaling scaling = quantizer.scaling;
  require(scaling != kDelayed || quantizer.scale,
          "{}: {}.scale is NULL, but delayed scaling reads it. Pass one float32.", op, name);
  require(scaling == kDelayed || !quantizer.scale,
          "{}: {}.scale is set, but only delayed scaling reads it. Pass NULL.", op, name);
  require(scaling != kNvfp4 || quantizer.amax,
          "{}: {}.amax is NULL, but NVFP4's codes mean nothing without it. Pass one float32.", op, name);
  require(quantizer.amax_epsilon >= 0 && std::isfinite(quantizer.amax_epsilon),
          "{}: {}.amax_epsilon is {}. Pass a finite number, 0 or more.", op, name, quantizer.amax_epsilon);
  require(
      scaling == kCurrent || scaling == kBlock || (!quantizer.power_of_two && quantizer.amax_epsilon == 0),
      "{}: {} has power_of_two {} and amax_epsilon {}, which only current and block scaling use. Leave them "
      "zero.",
      op, name, static_cast<int>(quantizer.power_of_two), quantizer.amax_epsilon);
  refuse_unused(op, name, "square_blocks", quantizer.square && scaling != kBlock && scaling != kNvfp4,
                "block scaling and NVFP4");
  refuse_unused(op, name, "hadamard_amax", quantizer.hadamard && (scaling != kNvfp4 || quantizer.square),
                "NVFP4 without square blocks");
  refuse_unused(op, name, "random_state", quantizer.stochastic && scaling != kNvfp4, "NVFP4");
}

// One number for the tensor, or for each group.
void check_numbers(const Check& numbers, const ops::Groups* groups) {
  groups == nullptr ? numbers.scalar() : numbers.dtype(DType::kFloat32).shape({groups->count});
}

// One orientation of an output, as the caller holds it.
struct Orientation {
  Blocks blocks;
  bool padded;
  int64_t lines;
  int64_t length;
  int64_t scaled_lines = lines;  // Those that its scales are for, which may count the padding of groups.

  int64_t used_bytes() const { return ops::codes_shape(blocks, lines, length)[1]; }
  int64_t bytes() const { return round_up(used_bytes(), padded ? ops::kFp8Padding : 1); }
  Dims scales_shape() const {
    return ops::scales_shape(blocks, scaled_lines, bytes() * codes_per_byte(blocks));
  }

  // The scales that the writer fills in. Those of blocks that are all padding are zeroed here.
  Tensor used_scales(Program& program, const Tensor& scales) const {
    if (!scales) return scales;
    const int64_t used = ops::scales_shape(blocks, lines, length)[1];
    ops::fill_zero(program, scales.slice(1, used, scales.cols() - used));
    return scales.slice(1, 0, used);
  }
};

// Checks each tensor on its own.
ops::Outputs read_outputs(Call& call, const ops::Producer& producer, const Dims& shape, std::string_view name,
                          const ng_output& given, const Orientation& rows, const Orientation& cols,
                          const ops::Groups* groups) {
  const auto declare = [&](const char* field, const DLTensor* pointer, auto check) {
    const std::string full_name = format("{}.{}", name, field);
    Tensor tensor = call.optional_output(full_name, pointer);
    check(Check(call.op(), full_name, tensor));
    return tensor;
  };
  const Blocks blocks = rows.blocks;
  const bool fp4 = blocks == Blocks::kNvfp4;
  const auto codes = [&](const Check& c) -> const Check& { return fp4 ? c.dtype(DType::kUInt8) : c.fp8(); };
  const auto scales = [&](const char* field, const DLTensor* pointer, const Tensor& data,
                          const Orientation& way) {
    const bool needed = data && blocks != Blocks::kNone;
    refuse_unused(call.op(), name, field, pointer != nullptr && !needed, "codes that have a block scaling");
    return declare(field, pointer, [&](const Check& c) {
      if (needed) c.present().dtype(scale_dtype(blocks)).shape(way.scales_shape());
    });
  };
  ops::Outputs out{.padded = rows.padded, .groups = groups};
  out.plain = declare("plain", given.plain, [&](const Check& c) { c.dtype(producer.dtype).shape(shape); });
  out.rowwise = declare("rowwise", given.rowwise, [&](const Check& c) {
    codes(c).shape(out.padded || fp4 ? Dims{rows.lines, rows.bytes()} : shape);
  });
  out.columnwise = declare("columnwise", given.columnwise, [&](const Check& c) {
    codes(c).shape({cols.lines, cols.bytes()});
    if (out.rowwise) c.dtype(out.rowwise.dtype);
  });
  out.scale = declare("scale", given.scale, [&](const Check& c) { check_numbers(c, groups); });
  out.scale_inv = declare("scale_inv", given.scale_inv, [&](const Check& c) { check_numbers(c, groups); });
  out.column_sums = declare("column_sums", given.column_sums, [&](const Check& c) {
    c.wide().shape(groups == nullptr ? Dims{producer.cols} : Dims{groups->count, producer.cols});
  });
  out.rowwise_scales = scales("rowwise_scale_inv", given.rowwise_scale_inv, out.rowwise, rows);
  out.columnwise_scales = scales("columnwise_scale_inv", given.columnwise_scale_inv, out.columnwise, cols);
  return out;
}

void check_agreement(const char* op, std::string_view name, const ops::Quantizer& quantizer,
                     const ops::Outputs& out) {
  const bool codes = out.rowwise || out.columnwise;
  if (quantizer.scaling == ops::Scaling::kNone) {
    require(!codes && !out.scale && !out.scale_inv && !out.padded,
            "{}: {} sets rowwise, columnwise, scale, scale_inv or padded, but has no scaling. Give it a "
            "quantizer that has one.",
            op, name);
    require(out.plain || out.column_sums || quantizer.amax,
            "{}: {} asks for nothing. Set plain, rowwise, columnwise, column_sums or its quantizer's amax.",
            op, name);
    return;
  }
  require(codes, "{}: {} has a scaling, but no codes. Set rowwise or columnwise, or use NG_SCALING_NONE.", op,
          name);
  require(
      quantizer.scaling != ops::Scaling::kCurrent || out.scale || out.scale_inv,
      "{}: {}.scale_inv is NULL, so the scale that current scaling finds would be lost. Pass one float32.",
      op, name);
  require(quantizer.blocks() == Blocks::kNone || (!out.scale && !out.scale_inv),
          "{}: {} sets scale or scale_inv, but each block has its own. Use rowwise_scale_inv and "
          "columnwise_scale_inv.",
          op, name);
  refuse_unused(op, name, "quantizer.hadamard_amax", quantizer.hadamard && !out.columnwise,
                "columnwise codes");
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

ops::Quantizer read_quantizer(Call& call, const std::string& name, const ng_quantizer* pointer,
                              const ops::Groups* groups) {
  const char* op = call.op();
  const ng_quantizer given = call.read_optional(name, pointer);
  ops::Quantizer quantizer{
      .scaling = read_scaling(call, name, given.scaling),
      .power_of_two = call.flag(name + ".power_of_two", given.power_of_two),
      .amax_epsilon = static_cast<float>(given.amax_epsilon),
      .scale = call.optional_input(name + ".scale", given.scale),
      .amax = call.optional_output(name + ".amax", given.amax),
      .square = call.flag(name + ".square_blocks", given.square_blocks),
      .hadamard = given.hadamard_amax != nullptr,
      .hadamard_amax = call.optional_output(name + ".hadamard_amax", given.hadamard_amax),
      .stochastic = given.random_state != nullptr,
      .random_state = call.optional_input(name + ".random_state", given.random_state)};
  check_numbers(Check(op, name + ".scale", quantizer.scale), groups);
  check_numbers(Check(op, name + ".amax", quantizer.amax), groups);
  check_numbers(Check(op, name + ".hadamard_amax", quantizer.hadamard_amax), groups);
  Check(op, name + ".random_state", quantizer.random_state).random_state();
  check_options(op, name, quantizer);
  return quantizer;
}

void write_output(Call& call, const ops::Producer& producer, const Dims& shape, std::string_view name,
                  const ng_output* output, const ops::Groups* groups) {
  const ng_output given = call.read(name, output);
  ops::Quantizer quantizer = read_quantizer(call, format("{}.quantizer", name), given.quantizer, groups);
  const bool padded = call.flag(format("{}.padded", name), given.padded);
  const Blocks blocks = quantizer.blocks();
  const int64_t height = groups == nullptr ? producer.rows : groups->padded_rows();
  const Orientation rows{blocks, padded, producer.rows, producer.cols,
                         block_height(blocks) > 1 ? height : producer.rows};
  const Orientation cols{blocks, padded, producer.cols, height};
  const ops::Outputs out = read_outputs(call, producer, shape, name, given, rows, cols, groups);
  check_agreement(call.op(), name, quantizer, out);
  // Groups start on vectors, which the writer stores whole.
  require(groups == nullptr || out.columnwise.has_aligned_rows(),
          "{}: {}.columnwise has strides {}, and its rows are aligned to {} bytes. Make them contiguous, and "
          "align them to 16.",
          call.op(), name, out.columnwise.strides, out.columnwise.row_alignment());
  if (const Tensor& codes = out.rowwise ? out.rowwise : out.columnwise; is_fp8(codes.dtype))
    quantizer.format = codes.dtype;

  Program& program = call.program();
  ops::Outputs matrices = out;
  matrices.rowwise_scales = rows.used_scales(program, out.rowwise_scales);
  matrices.columnwise_scales = cols.used_scales(program, out.columnwise_scales);
  const auto write_codes = [&](const Tensor& codes, const Orientation& way, const auto& write) {
    write_columns(program, codes, way.lines, way.bytes(), way.used_bytes(), write);
  };
  write_columns(program, out.plain, producer.rows, producer.cols, producer.cols, [&](const Tensor& plain) {
    write_codes(out.rowwise, rows, [&](const Tensor& rowwise) {
      write_codes(out.columnwise, cols, [&](const Tensor& columnwise) {
        matrices.plain = plain;
        matrices.rowwise = rowwise;
        matrices.columnwise = columnwise;
        ops::write(program, producer, quantizer, matrices);
      });
    });
  });
}

ops::Operand declare_operand(Call& call, std::string_view name, const ng_operand* operand) {
  using enum ops::Scaling;
  const ng_operand given = call.read(name, operand);
  const ops::Quantizer made{.scaling = read_scaling(call, name, given.scaling),
                            .power_of_two = call.flag(format("{}.power_of_two", name), given.power_of_two),
                            .square = call.flag(format("{}.square_blocks", name), given.square_blocks)};
  refuse_unused(call.op(), name, "square_blocks",
                made.square && made.scaling != kBlock && made.scaling != kNvfp4, "block scaling and NVFP4");
  refuse_unused(call.op(), name, "power_of_two",
                made.power_of_two && made.scaling != kBlock && made.scaling != kCurrent,
                "current and block scaling");
  return {.data = call.input(format("{}.data", name), given.data),
          .scale_inv = call.optional_input(format("{}.scale_inv", name), given.scale_inv),
          .blocks = made.blocks(),
          .power_of_two = made.power_of_two,
          .amax = call.optional_input(format("{}.amax", name), given.amax)};
}

ops::Operand read_operand(Call& call, std::string_view name, const ng_operand* operand) {
  ops::Operand result = declare_operand(call, name, operand);
  if (call.read(name, operand).scaling != NG_SCALING_NONE) result.check(call.op(), name);
  return result;
}

}  // namespace ng::c_api

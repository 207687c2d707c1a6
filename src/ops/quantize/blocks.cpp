// Plans the block recipes' writers.
#include <utility>

#include "ops/copy/copy.h"
#include "ops/grouped/groups.h"
#include "ops/quantize/operand.h"
#include "ops/quantize/quantize_backends.h"
#include "ops/quantize/transformed_amax.h"

namespace ng::ops {
namespace {

// A matrix in memory is quantized as it is, and computed values as an unfused op would have stored them.
DType value_dtype(const Producer& producer, const Outputs& outputs) {
  const Tensor& source = producer.source;
  return source && is_wide(source.dtype) && !outputs.plain ? source.dtype : producer.dtype;
}

// No block may straddle two halves, and both tiles must fit the least shared memory that any GPU has.
bool fuses(const Producer& producer) {
  return producer.halves == 1 || (producer.cols / 2 % kTileSize == 0 && size_of(producer.dtype) == 2);
}

Arguments<BlockParams> arguments(const Producer& producer, const Quantizer& quantizer, DType dtype) {
  Arguments<BlockParams> args;
  args->rows = producer.yielded_rows();
  args->cols = producer.yielded_cols();
  set_block_rule(*args, quantizer, dtype);
  args.bind(args->rowwise.amax, quantizer.amax);
  args.bind(args->columnwise.amax, quantizer.hadamard ? quantizer.hadamard_amax : quantizer.amax);
  return args;
}

Tensor with_padding(Tensor codes, bool padded) {
  if (padded) codes.shape[1] = round_up(codes.cols(), kFp8Padding);
  return codes;
}

// Kernels write whole, aligned strips. If `out` has no room for those, this returns the codes to copy to it.
Tensor bind_lines(Program& program, Arguments<BlockParams>& args, BlockLines& lines, Blocks blocks,
                  const Dims& shape, const Operand& out, bool grouped) {
  if (!out) return {};
  ensure(out.data.shape == codes_shape(blocks, shape[0], shape[1]) &&
             out.scale_inv.dtype == scale_dtype(blocks) &&
             (grouped || out.scale_inv.shape == scales_shape(blocks, shape[0], shape[1])),
         "codes and scales fit their blocks");
  const Tensor codes = with_padding(out.data, out.padded);
  const int64_t strip = kStrip / codes_per_byte(blocks);
  lines.length = shape[1];
  lines.bytes = round_up(codes.cols(), strip);
  Tensor staged;
  if (lines.bytes != codes.cols() || codes.row_alignment() < strip)
    staged = program.temporary(codes.dtype, {shape[0], lines.bytes}).slice(1, 0, codes.cols());
  args.bind(lines.codes, staged ? staged : codes);
  bind_scales(args, lines.scales, out.scale_inv);
  return staged;
}

void launch(Program& program, const Producer& producer, const Quantizer& quantizer, const Outputs& outputs,
            const Arguments<BlockParams>& args, const BlockParts& parts) {
  Arguments<Grouping> grouping = grouping_of(producer, outputs);
  grouping->amax_stride = group_stride(quantizer.amax);
  grouping->columnwise_amax_stride =
      group_stride(quantizer.hadamard ? quantizer.hadamard_amax : quantizer.amax);
  if (program.target().cuda) return write_blocks_cuda(program, producer, args, parts, grouping);
  write_blocks_cpu(program, producer, args, parts, grouping);
}

// The passes that come before the codes. A row pass takes over the plain values.
void measure(Program& program, const Producer& producer, const Quantizer& quantizer, DType dtype,
             Outputs& outputs) {
  const Tensor amax = quantizer.knows_amax ? Tensor{} : quantizer.amax;
  const bool transformed = amax && quantizer.hadamard;
  const bool by_rows = producer.row_pass && !transformed && outputs.groups == nullptr;
  if (producer.row_pass) {
    const Tensor raised = by_rows ? amax : Tensor{};
    if (raised) fill_zero(program, raised);
    producer.row_pass(program, std::exchange(outputs.plain, {}), raised);
  }
  if (amax && !transformed && !by_rows) {
    Producer rounded = producer;
    rounded.row_pass = {};
    if (rounded.source.dtype != dtype) rounded.source = {};
    write(program, rounded, {.amax = amax}, {.groups = outputs.groups});
  }
  if (!transformed) return;
  fill_zero(program, amax);
  fill_zero(program, quantizer.hadamard_amax);
  launch(program, producer, quantizer, outputs, arguments(producer, quantizer, dtype), {.aligned = true});
}

}  // namespace

Blocks Quantizer::blocks() const {
  switch (scaling) {
    case Scaling::kBlock:
      return square ? Blocks::kFp8Squares : Blocks::kFp8Runs;
    case Scaling::kMx:
      return Blocks::kMx;
    case Scaling::kNvfp4:
      return Blocks::kNvfp4;
    default:
      return Blocks::kNone;
  }
}

void measure_transformed(Program& program, const Producer& producer, const Quantizer& quantizer,
                         const Tensor& plain) {
  if (!fuses(producer))
    return measure_transformed(program, identity(program, materialize(program, producer)), quantizer, {});
  Outputs outputs{.plain = plain};
  measure(program, producer, quantizer, value_dtype(producer, outputs), outputs);
}

void write_blocks(Program& program, const Producer& producer, const Quantizer& quantizer, Outputs outputs) {
  const bool codes = outputs.rowwise || outputs.columnwise;
  if (!codes || !fuses(producer)) {
    if (codes && !outputs.plain)
      outputs.plain = program.temporary(producer.dtype, {producer.rows, producer.cols});
    const Tensor plain = std::exchange(outputs.plain, {});
    write(program, producer, {},
          {.plain = plain, .column_sums = std::exchange(outputs.column_sums, {}), .groups = outputs.groups});
    if (codes) write_blocks(program, identity(program, plain), quantizer, outputs);
    return;
  }
  const Blocks blocks = quantizer.blocks();
  Quantizer applied = quantizer;
  applied.hadamard = quantizer.hadamard && outputs.columnwise;
  ensure(blocks != Blocks::kNvfp4 || (applied.amax && (!applied.hadamard || applied.hadamard_amax)),
         "NVFP4 has tensors for its amaxes");
  ensure(!quantizer.stochastic || quantizer.random_state, "stochastic rounding has a random state");
  ensure(!quantizer.hadamard || !quantizer.square, "square blocks are not transformed");
  const DType dtype = value_dtype(producer, outputs);
  measure(program, producer, applied, dtype, outputs);

  Arguments<BlockParams> args = arguments(producer, applied, dtype);
  const bool grouped = outputs.groups != nullptr;
  const int64_t height = grouped ? outputs.groups->padded_rows() : producer.rows;
  const Tensor rowwise = bind_lines(program, args, args->rowwise, blocks, {producer.rows, producer.cols},
                                    {outputs.rowwise, outputs.rowwise_scales, outputs.padded}, grouped);
  const Tensor columnwise =
      bind_lines(program, args, args->columnwise, blocks, {producer.cols, height},
                 {outputs.columnwise, outputs.columnwise_scales, outputs.padded}, grouped);
  args->rowwise.first_counter = uint64_t{quantizer.noise_stream} << 56;
  args->columnwise.first_counter = args->rowwise.first_counter | uint64_t{1} << 55;
  if (quantizer.stochastic) args.bind(args->random_state, quantizer.random_state);
  args.bind(args->plain, outputs.plain);
  const Tensor partials = column_partials(program, producer, outputs);
  args.bind(args->column_sums, partials);
  launch(program, producer, applied, outputs, args,
         {.blocks = blocks,
          .plain = static_cast<bool>(outputs.plain),
          .rowwise = static_cast<bool>(outputs.rowwise),
          .columnwise = static_cast<bool>(outputs.columnwise),
          .column_sums = static_cast<bool>(partials),
          .stochastic = quantizer.stochastic,
          .aligned = takes_runs(outputs.plain)});
  if (rowwise) copy(program, rowwise, with_padding(outputs.rowwise, outputs.padded));
  if (columnwise) copy(program, columnwise, with_padding(outputs.columnwise, outputs.padded));
  finish_column_sums(program, partials, outputs);
}

}  // namespace ng::ops

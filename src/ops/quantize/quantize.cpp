#include "ops/quantize/quantize.h"

#include <algorithm>
#include <utility>

#include "ops/copy/copy.h"
#include "ops/grouped/groups.h"
#include "ops/quantize/quantize_backends.h"
#include "ops/reduce/reduce.h"

namespace ng::ops {
namespace {

// What one pass over the tiles does, beyond writing `outputs`, which are matrices with contiguous rows.
struct TilePass {
  Outputs outputs;
  Tensor raised_amax;
  Tensor measured_amax;
  bool rounded = false;
  bool is_second = false;
};

void zero_padding(Program& program, const Tensor& matrix) {
  Tensor whole = matrix;
  whole.shape = matrix.shape.with_last(round_up(matrix.cols(), kFp8Padding));
  fill_zero(program, whole.slice(1, matrix.cols(), whole.cols() - matrix.cols()));
}

void write_tiles(Program& program, const Producer& producer, const Quantizer& quantizer,
                 const TilePass& pass) {
  Outputs out = pass.outputs;
  if (producer.transposed) std::swap(out.rowwise, out.columnwise);
  const WriterParts parts{.plain = static_cast<bool>(out.plain),
                          .fp8 = out.rowwise || out.columnwise || out.scale || out.scale_inv,
                          .rowwise = static_cast<bool>(out.rowwise),
                          .columnwise = static_cast<bool>(out.columnwise),
                          .amax = static_cast<bool>(pass.raised_amax),
                          .column_sums = static_cast<bool>(out.column_sums),
                          .aligned = takes_runs(out.plain) && takes_runs(out.rowwise)};
  if (!parts.plain && !parts.fp8 && !parts.amax && !parts.column_sums) return;
  const Tensor partials = column_partials(program, producer, out);

  Arguments<WriterParams> args;
  args->rows = producer.yielded_rows();
  args->cols = producer.yielded_cols();
  args.bind(args->plain, out.plain);
  args.bind(args->rowwise, out.rowwise);
  args.bind(args->columnwise, out.columnwise);
  args->columnwise_length = out.padded ? round_up(args->rows, kFp8Padding) : args->rows;
  if (out.columnwise.has_aligned_rows()) {
    args->columnwise_vector_length = args->columnwise_length / kVectorBytes * kVectorBytes;
  }
  args.bind(args->column_sums, partials);
  args.bind(args->amax, pass.raised_amax);
  Arguments<Grouping> grouping = grouping_of(producer, out);
  grouping->amax_stride = group_stride(pass.raised_amax);
  args->descends = !pass.is_second;
  args->rounding = pass.rounded ? producer.dtype : DType::kFloat32;
  if (parts.fp8) {
    const Tensor given = quantizer.scaling == Scaling::kDelayed ? quantizer.scale : Tensor{};
    args.bind(args->given_scale, given);
    args.bind(args->measured_amax, pass.measured_amax);
    args->format = quantizer.format;
    args->power_of_two = quantizer.power_of_two;
    args->amax_epsilon = quantizer.amax_epsilon;
    args.bind(args->scale, out.scale);
    args.bind(args->scale_inv, out.scale_inv);
    grouping->given_scale_stride = group_stride(given);
    grouping->measured_amax_stride = group_stride(pass.measured_amax);
    grouping->scale_stride = group_stride(out.scale);
    grouping->scale_inv_stride = group_stride(out.scale_inv);
  }
  (program.target().cuda ? write_tiles_cuda : write_tiles_cpu)(program, producer, args, parts, grouping);

  if (out.padded && out.rowwise) zero_padding(program, out.rowwise);
  finish_column_sums(program, partials, out);
}

void write_matrices(Program& program, const Producer& producer, const Quantizer& quantizer,
                    const Outputs& outputs) {
  if (quantizer.blocks() != Blocks::kNone) return write_blocks(program, producer, quantizer, outputs);
  const bool current = quantizer.scaling == Scaling::kCurrent;
  const bool delayed = quantizer.scaling == Scaling::kDelayed;
  // Delayed scaling casts straight from FP32. The other recipes see what an unfused op would have stored.
  TilePass pass{.outputs = outputs, .rounded = outputs.plain || (!delayed && !producer.source)};

  Tensor measured;  // The amax that this call finds from scratch.
  if (delayed) {
    pass.raised_amax = quantizer.amax;
  } else if (current && quantizer.knows_amax) {
    pass.measured_amax = quantizer.amax;
  } else if (quantizer.amax) {
    measured = quantizer.amax;
    fill_zero(program, measured);
  } else if (current) {
    measured = program.zeros(DType::kFloat32, {outputs.groups != nullptr ? outputs.groups->count : 1});
  }

  const bool by_rows = producer.row_pass && outputs.groups == nullptr;  // A row pass knows of no groups.
  if (producer.row_pass)
    producer.row_pass(program, std::exchange(pass.outputs.plain, {}), by_rows ? measured : Tensor{});
  if (!by_rows && current && measured) {
    write_tiles(program, producer, quantizer,
                {.outputs = {.groups = outputs.groups}, .raised_amax = measured, .rounded = pass.rounded});
  } else if (!by_rows && measured) {
    pass.raised_amax = measured;
  }
  pass.is_second = producer.row_pass || (current && measured);
  if (current && measured) pass.measured_amax = std::move(measured);
  write_tiles(program, producer, quantizer, pass);
}

}  // namespace

bool takes_runs(const Tensor& matrix) {
  return !matrix || matrix.row_alignment() >= std::min(kVectorBytes, 8 * size_of(matrix.dtype));
}

Tensor column_partials(Program& program, const Producer& producer, const Outputs& outputs) {
  if (!outputs.column_sums) return {};
  const int64_t tiles =
      outputs.groups != nullptr ? outputs.groups->tiles() : ceil_div(producer.rows, kTileSize);
  return program.temporary(DType::kFloat32, {tiles, producer.cols});
}

void finish_column_sums(Program& program, const Tensor& partials, const Outputs& outputs) {
  if (!partials) return;
  if (outputs.groups != nullptr) return sum_tiles(program, *outputs.groups, partials, outputs.column_sums);
  sum_partials(program, partials, outputs.column_sums);
}

Arguments<Grouping> grouping_of(const Producer& producer, const Outputs& outputs) {
  Arguments<Grouping> grouping;
  if (outputs.groups == nullptr) return grouping;
  outputs.groups->bind(grouping, grouping->groups);
  grouping->all_cols = producer.cols;
  if (outputs.plain) grouping->plain_row_bytes = outputs.plain.stride(0) * size_of(outputs.plain.dtype);
  return grouping;
}

void write(Program& program, const Producer& producer, const Quantizer& quantizer, const Outputs& outputs) {
  // These have one orientation only.
  if (producer.transposed && (outputs.plain || outputs.column_sums || outputs.groups != nullptr))
    return write(program, identity(program, dense(program, producer.source), producer.dtype), quantizer,
                 outputs);
  Outputs staged = outputs;
  write_matrix(program, outputs.plain, [&](const Tensor& plain) {
    write_matrix(program, outputs.rowwise, [&](const Tensor& rowwise) {
      write_matrix(program, outputs.columnwise, [&](const Tensor& columnwise) {
        staged.plain = plain;
        staged.rowwise = rowwise;
        staged.columnwise = columnwise;
        write_matrices(program, producer, quantizer, staged);
      });
    });
  });
}

Tensor materialize(Program& program, const Producer& producer) {
  Tensor plain = program.temporary(producer.dtype, {producer.rows, producer.cols});
  write(program, producer, {}, {.plain = plain});
  return plain;
}

}  // namespace ng::ops

#include "ops/quantize/quantize.h"

#include <algorithm>
#include <utility>

#include "ops/copy/copy.h"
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
  const Tensor partials = column_partials(program, producer, out.column_sums);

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
  args->rounding = pass.rounded ? producer.dtype : DType::kFloat32;
  if (parts.fp8) {
    if (quantizer.scaling == Scaling::kDelayed) args.bind(args->given_scale, quantizer.scale);
    args.bind(args->measured_amax, pass.measured_amax);
    args->format = quantizer.format;
    args->power_of_two = quantizer.power_of_two;
    args->amax_epsilon = quantizer.amax_epsilon;
    args.bind(args->scale, out.scale);
    args.bind(args->scale_inv, out.scale_inv);
  }
  (program.target().cuda ? write_tiles_cuda : write_tiles_cpu)(program, producer, args, parts);

  if (out.padded && out.rowwise) zero_padding(program, out.rowwise);
  if (partials) sum_partials(program, partials, out.column_sums);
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
  } else if (quantizer.amax) {
    measured = quantizer.amax;
    fill_zero(program, measured);
  } else if (current) {
    measured = program.zeros(DType::kFloat32, {1});
  }

  if (producer.row_pass) {
    producer.row_pass(program, std::exchange(pass.outputs.plain, {}), measured);
  } else if (current) {
    write_tiles(program, producer, quantizer, {.raised_amax = measured, .rounded = pass.rounded});
  } else if (measured) {
    pass.raised_amax = measured;
  }
  if (current) pass.measured_amax = std::move(measured);
  write_tiles(program, producer, quantizer, pass);
}

}  // namespace

bool takes_runs(const Tensor& matrix) {
  return !matrix || matrix.row_alignment() >= std::min(kVectorBytes, 8 * size_of(matrix.dtype));
}

Tensor column_partials(Program& program, const Producer& producer, const Tensor& column_sums) {
  if (!column_sums) return {};
  return program.temporary(DType::kFloat32, {ceil_div(producer.rows, kTileSize), producer.cols});
}

void write(Program& program, const Producer& producer, const Quantizer& quantizer, const Outputs& outputs) {
  if (producer.transposed && (outputs.plain || outputs.column_sums))  // These have one orientation only.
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

#include "ops/quantize/dequantize.h"

#include <algorithm>

#include "ops/copy/copy.h"
#include "ops/quantize/dequantize_params.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

// A run starts at a multiple of kTileSize, and so with a block.
template <Blocks kBlocks>
NG_VECTORISED void dequantize_cpu(const DequantizeParams& p, const Run& run) {
  float* values = run.values[0];
  if constexpr (kBlocks == Blocks::kNvfp4) {
    const uint8_t* bytes = static_cast<const uint8_t*>(p.codes.data) + run.row * p.codes.stride + run.col / 2;
    for (int64_t i = 0; i < ceil_div(run.count, 2); ++i) {
      values[2 * i] = e2m1_value(bytes[i]);
      values[2 * i + 1] = e2m1_value(bytes[i] >> 4);
    }
  } else {
    cpu::load(p.codes, run.row, run.col, run.count, values);
  }
  const float factor = p.factor.value();
  for (int64_t first = 0; first < run.count; first += block_length(kBlocks)) {
    const float scale = p.block_scale<kBlocks>(run.row, run.col + first);
    const int64_t end = std::min(run.count, first + block_length(kBlocks));
    for (int64_t i = first; i < end; ++i) values[i] = values[i] * scale * factor;
  }
}

Producer scaled_codes(Program& program, const Operand& x, DType dtype, bool whole) {
  const Tensor matrix = as_matrix(program, x.data);
  Arguments<DequantizeParams> args;
  args.bind(args->codes, matrix);
  if (x.blocks != Blocks::kNone) bind_scales(args, args->block_scales, x.scale_inv);
  if (whole) bind_factor(args, args->factor, x);
  Producer producer{
      .rows = matrix.rows(),
      .cols = x.length(),
      .dtype = dtype,
      .file = "ops/quantize/dequantize.cu",
      .template_prefix = format("ng::Dequantized<{}, {}", kernel_type(matrix), kernel_name(x.blocks)),
      .aligned = matrix.row_alignment() >= 8 / codes_per_byte(x.blocks)};  // A run is eight codes.
  dispatch(x.blocks, [&]<Blocks kBlocks> { producer.bind(args, dequantize_cpu<kBlocks>); });
  return producer;
}

}  // namespace

Producer dequantize(Program& program, std::string_view op, const Operand& x, DType dtype) {
  x.check(op, "x");
  return scaled_codes(program, x, dtype, true);
}

Producer apply_block_scales(Program& program, const Operand& x, DType dtype) {
  return scaled_codes(program, x, dtype, false);
}

}  // namespace ng::ops

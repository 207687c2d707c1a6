#include "ops/shard/shard.h"

#include <bit>
#include <limits>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/shard/shard_backends.h"

namespace ng::ops {
namespace {

// A block's height and width.
std::pair<int, int> block_size(const Quantizer& quantizer, const Shard& shard) {
  const int length = block_length(quantizer.blocks());
  const int across = quantizer.square ? length : 1;
  return shard.columnwise ? std::pair(length, across) : std::pair(across, length);
}

void check_shard(std::string_view op, const Shard& shard, Blocks blocks) {
  Check(op, "the shard", shard.values).present().wide().rank(1);
  const int64_t count = shard.values.numel();
  require(shard.rows >= 0 && shard.cols >= 0 &&
              (shard.cols == 0 || shard.rows <= std::numeric_limits<int64_t>::max() / 2 / shard.cols),
          "{}: the matrix has shape {}. Pass sizes that a tensor can have.", op,
          Dims{shard.rows, shard.cols});
  require(
      shard.start >= 0 && shard.start <= shard.rows * shard.cols - count,
      "{}: the shard has {} elements from offset {}, but the matrix has shape {}. Pass a range within it.",
      op, count, shard.start, Dims{shard.rows, shard.cols});
  require(
      !shard.columnwise || (blocks != Blocks::kNone && blocks != Blocks::kNvfp4),
      "{}: columnwise is set, but only block scaling and MXFP8 have such codes in a shard's order. Leave it "
      "out, and transpose the gathered matrix.",
      op);
  require(blocks != Blocks::kNvfp4 || (shard.cols % kStrip == 0 && shard.start % 2 == 0 && count % 2 == 0),
          "{}: the shard has {} elements from offset {} of rows of {}, but NVFP4 packs two to a byte in "
          "blocks of 16. Make the first two even, and the last a multiple of 16.",
          op, count, shard.start, shard.cols);
}

void check(std::string_view op, const Shard& shard, const Quantizer& quantizer, const Tensor& block_amax) {
  const Blocks blocks = quantizer.blocks();
  require(quantizer.scaling != Scaling::kNone, "{}: the quantizer has no scaling. Give it one.", op);
  require(!quantizer.hadamard && !quantizer.stochastic,
          "{}: the quantizer has a Hadamard transform or stochastic rounding, which weights do not take. "
          "Turn them off.",
          op);
  check_shard(op, shard, blocks);
  Check(op, "the quantizer's amax", quantizer.amax).scalar();
  Check(op, "the quantizer's scale", quantizer.scale).scalar();
  if (quantizer.scaling == Scaling::kCurrent || blocks == Blocks::kNvfp4)
    Check(op, "the quantizer's amax", quantizer.amax).present();
  if (blocks == Blocks::kNone) {
    require(!block_amax, "{}: block_amax is set, but the quantizer has no blocks. Leave it out.", op);
  } else {
    Check(op, "block_amax", block_amax)
        .present()
        .dtype(DType::kFloat32)
        .shape(block_amax_shape(quantizer, shard))
        .contiguous();
  }
}

Arguments<ShardParams> arguments(Program& program, const Shard& shard, const Quantizer& quantizer,
                                 const Tensor& block_amax) {
  Arguments<ShardParams> args;
  args.bind(args->values, as_matrix(program, shard.values));
  args->start = shard.start;
  args->count = shard.values.numel();
  args->cols = shard.cols;
  args->strips_in_row = ceil_div(shard.cols, kStrip);
  if (args->count > 0) {
    const auto strip_of = [&](int64_t element) {
      return element / shard.cols * args->strips_in_row + element % shard.cols / kStrip;
    };
    args->first_strip = strip_of(shard.start);
    args->strips = strip_of(shard.start + args->count - 1) + 1 - args->first_strip;
  }
  args->rounding = shard.rounding.value_or(shard.values.dtype);
  args->columnwise = shard.columnwise;
  const auto [height, width] = block_size(quantizer, shard);
  args->row_shift = std::countr_zero(static_cast<unsigned>(height));
  args->col_shift = std::countr_zero(static_cast<unsigned>(width));
  args->blocks_in_row = ceil_div(shard.cols, width);
  args.bind(args->block_amax, block_amax);
  args.bind(args->tensor_amax, quantizer.amax);
  return args;
}

void launch(Program& program, const char* kernel, const Arguments<ShardParams>& args, const Shard& shard,
            Blocks blocks) {
  const int64_t threads = args->strips + args->scale_lines * args->scales_in_line;
  program.launch(
      {"ops/shard/shard.cu", format("ng::{}<{}, {}>", kernel, kernel_type(shard.values), kernel_name(blocks)),
       ceil_div(threads, kShardThreads), kShardThreads},
      {args});
}

void bind_tensor_scale(Arguments<ShardParams>& args, std::string_view op, const Quantizer& quantizer,
                       const Tensor& scale_inv, const Tensor& scale) {
  Check(op, "scale_inv", scale_inv).present().scalar();
  Check(op, "scale", scale).scalar();
  WriterParams& rule = args->tensor_rule;
  if (quantizer.scaling == Scaling::kDelayed) {
    Check(op, "the quantizer's scale", quantizer.scale).present();
    args.bind(rule.given_scale, quantizer.scale);
  }
  args.bind(rule.measured_amax, quantizer.amax);
  rule.format = quantizer.format;
  rule.power_of_two = quantizer.power_of_two;
  rule.amax_epsilon = quantizer.amax_epsilon;
  args.bind(rule.scale, scale);
  args.bind(rule.scale_inv, scale_inv);
  args->scale_lines = args->scales_in_line = 1;
}

void bind_block_scales(Arguments<ShardParams>& args, std::string_view op, const Shard& shard, Blocks blocks,
                       const Tensor& scale_inv) {
  const Dims shape = shard.columnwise ? scales_shape(blocks, shard.cols, shard.rows)
                                      : scales_shape(blocks, shard.rows, shard.cols);
  Check(op, "scale_inv", scale_inv).present().dtype(scale_dtype(blocks)).shape(shape).writable();
  bind_scales(args, args->scales, scale_inv);
  args->scale_lines = shape[0];
  args->scales_in_line = shape[1];
}

}  // namespace

Dims block_amax_shape(const Quantizer& quantizer, const Shard& shard) {
  if (quantizer.blocks() == Blocks::kNone) return {0, 0};
  const auto [height, width] = block_size(quantizer, shard);
  return {ceil_div(shard.rows, height), ceil_div(shard.cols, width)};
}

void partial_amax(Program& program, std::string_view op, const Shard& shard, const Quantizer& quantizer,
                  const Tensor& block_amax) {
  check(op, shard, quantizer, block_amax);
  if (block_amax) {
    fill_zero(program, block_amax);
  } else {
    Check(op, "the quantizer's amax", quantizer.amax).present();
  }
  if (quantizer.amax && quantizer.scaling != Scaling::kDelayed) fill_zero(program, quantizer.amax);
  const Arguments<ShardParams> args = arguments(program, shard, quantizer, block_amax);
  if (program.target().cuda) return launch(program, "partial_amax", args, shard, quantizer.blocks());
  partial_amax_cpu(program, args, shard.values.dtype, quantizer.blocks());
}

void partial_cast(Program& program, std::string_view op, const Shard& shard, const Quantizer& quantizer,
                  const Tensor& block_amax, const Tensor& codes, const Tensor& scale_inv,
                  const Tensor& scale) {
  check(op, shard, quantizer, block_amax);
  const Blocks blocks = quantizer.blocks();
  Check(op, "codes", codes)
      .present()
      .dtype(quantizer.code_dtype())
      .shape({shard.values.numel() / codes_per_byte(blocks)})
      .contiguous();
  Arguments<ShardParams> args = arguments(program, shard, quantizer, block_amax);
  args.bind(args->codes, codes);
  set_block_rule(args->block_rule, quantizer, args->rounding);
  if (blocks == Blocks::kNone) {
    bind_tensor_scale(args, op, quantizer, scale_inv, scale);
  } else {
    bind_block_scales(args, op, shard, blocks, scale_inv);
  }
  if (program.target().cuda) return launch(program, "partial_cast", args, shard, blocks);
  partial_cast_cpu(program, args, shard.values.dtype, blocks);
}

}  // namespace ng::ops

#include <algorithm>

#include "ops/quantize/quantize_backends.h"

namespace ng::ops {
namespace {

std::string producer_type(const Producer& producer, bool aligned_outputs) {
  const bool wide = producer.aligned && aligned_outputs && producer.yielded_cols() % 8 == 0;
  return format("{}, {}>", producer.template_prefix, wide ? 8 : 1);
}

}  // namespace

void write_tiles_cuda(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                      const WriterParts& parts) {
  const DType rounding = parts.fp8 || parts.amax ? args->rounding : DType::kFloat32;
  const std::string kernel = format("ng::write_tiles<{}, ng::Writer<{}, {}, {}, {}, {}, {}, {}>>",
                                    producer_type(producer, parts.aligned),
                                    parts.plain ? kernel_type(args->plain.dtype) : "ng::none",
                                    kernel_type(rounding), parts.fp8 ? kernel_type(args->format) : "ng::none",
                                    parts.rowwise, parts.columnwise, parts.amax, parts.column_sums);
  const int64_t tiles = ceil_div(args->rows, kTileSize) * ceil_div(args->cols, kTileSize);
  // An empty tensor has a scale too.
  program.launch({producer.file, kernel, std::max<int64_t>(tiles, parts.fp8 ? 1 : 0), kTileThreads},
                 {producer.arguments, args});
}

void write_blocks_cuda(Program& program, const Producer& producer, const Arguments<BlockParams>& args,
                       const BlockParts& parts) {
  const std::string stage =
      format("{}, {}", producer_type(producer, parts.aligned), kernel_type(args->dtype));
  const std::string writer =
      format("ng::BlockWriter<{}, {}, {}, {}, {}, {}, {}, {}, {}, {}>", kernel_name(parts.blocks),
             kernel_type(args->format), parts.plain, parts.rowwise, parts.columnwise, parts.column_sums,
             args->square, args->hadamard, parts.stochastic, producer.transposed);
  const std::string kernel = parts.blocks == Blocks::kNone
                                 ? format("ng::measure_hadamard<{}, {}>", stage, producer.transposed)
                                 : format("ng::write_blocks<{}, {}>", stage, writer);
  program.launch({producer.file, kernel, ceil_div(args->rows, kTileSize) * ceil_div(args->cols, kTileSize),
                  kTileThreads, producer.halves * size_of(args->dtype) * kTileSize * kTileSize},
                 {producer.arguments, args});
}

}  // namespace ng::ops

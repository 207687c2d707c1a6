#include <algorithm>

#include "ops/quantize/quantize_backends.h"

namespace ng::ops {

void write_tiles_cuda(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                      const WriterParts& parts) {
  const int width = producer.aligned && parts.aligned && args->cols % 8 == 0 ? 8 : 1;
  const DType rounding = parts.fp8 || parts.amax ? args->rounding : DType::kFloat32;
  const std::string kernel =
      format("ng::write_tiles<{}, {}>, ng::Writer<{}, {}, {}, {}, {}, {}, {}>>", producer.template_prefix,
             width, parts.plain ? kernel_type(args->plain.dtype) : "ng::none", kernel_type(rounding),
             parts.fp8 ? kernel_type(args->format) : "ng::none", parts.rowwise, parts.columnwise, parts.amax,
             parts.column_sums);
  const int64_t tiles = ceil_div(args->rows, kTileSize) * ceil_div(args->cols, kTileSize);
  // An empty tensor has a scale too.
  program.launch({producer.file, kernel, std::max<int64_t>(tiles, parts.fp8 ? 1 : 0), kTileThreads},
                 {producer.arguments, args});
}

}  // namespace ng::ops

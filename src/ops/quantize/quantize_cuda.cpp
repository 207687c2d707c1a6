#include <algorithm>

#include "ops/compose/compose.h"
#include "ops/quantize/quantize_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kTileElements = int64_t{kTileSize} * kTileSize;

bool has_wide_runs(const Producer& producer, bool aligned_outputs) {
  return producer.aligned && aligned_outputs && producer.yielded_cols() % 8 == 0;
}

std::string producer_type(const Producer& producer, bool wide) {
  std::string type = format("{}, {}>", producer.template_prefix, kWidthMark);
  std::ranges::replace(type, kWidthMark, wide ? '8' : '1');
  return type;
}

// Launches `kernel` on each tile, or on `least_blocks` if there are fewer. Groups have a kernel of their own.
void launch(Program& program, const Producer& producer, const std::string& kernel, const TileWork& work,
            const Arguments<Grouping>& grouping, int64_t least_blocks, int64_t shared_memory) {
  if (producer.feed && producer.feed(program, work)) return;
  const bool grouped = grouping->groups.count > 0;
  const int64_t row_tiles =
      grouped ? grouping->groups.most_tiles : ceil_div(producer.yielded_rows(), kTileSize);
  const int64_t blocks = std::max(row_tiles * ceil_div(producer.yielded_cols(), kTileSize), least_blocks);
  std::vector<ArgumentBytes> arguments{producer.arguments, work.arguments};
  if (grouped) arguments.push_back(grouping);
  program.launch({producer.file, (grouped ? "ng::grouped_" : "ng::") + kernel, blocks, kTileThreads,
                  shared_memory, true},
                 std::move(arguments));
}

}  // namespace

void write_tiles_cuda(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                      const WriterParts& parts, const Arguments<Grouping>& grouping) {
  const DType rounding = parts.fp8 || parts.amax ? args->rounding : DType::kFloat32;
  const bool wide = has_wide_runs(producer, parts.aligned);
  const TileWork work{
      .producer = producer_type(producer, wide),
      .writer = format("ng::Writer<{}, {}, {}, {}, {}, {}, {}>",
                       parts.plain ? kernel_type(args->plain.dtype) : "ng::none", kernel_type(rounding),
                       parts.fp8 ? kernel_type(args->format) : "ng::none", parts.rowwise, parts.columnwise,
                       parts.amax, parts.column_sums),
      .arguments = args,
      .only_measures = !parts.plain && !parts.fp8,
      .only_stores = parts.plain && !parts.fp8 && !parts.amax && args->plain.dtype == producer.dtype,
      .is_portable = wide && grouping->groups.count == 0 && !parts.column_sums};
  launch(program, producer, format("write_tiles<{}, {}>", work.producer, work.writer), work, grouping,
         parts.fp8 ? 1 : 0,  // An empty tensor has a scale too.
         parts.columnwise ? producer.halves * kTileElements : 0);
}

void write_blocks_cuda(Program& program, const Producer& producer, const Arguments<BlockParams>& args,
                       const BlockParts& parts, const Arguments<Grouping>& grouping) {
  const bool wide = has_wide_runs(producer, parts.aligned);
  const bool measures = parts.blocks == Blocks::kNone;
  const TileWork work{
      .producer = producer_type(producer, wide),
      .writer =
          format("ng::BlockWriter<{}, {}, {}, {}, {}, {}, {}, {}, {}, {}>", kernel_name(parts.blocks),
                 kernel_type(args->format), parts.plain, parts.rowwise, parts.columnwise, parts.column_sums,
                 args->square, args->hadamard, parts.stochastic, producer.transposed),
      .arguments = args,
      .in_blocks = true,
      .only_measures = measures,
      .is_portable = wide && grouping->groups.count == 0 && !parts.column_sums && !measures && !args->square};
  const std::string stage = format("{}, {}", work.producer, kernel_type(args->dtype));
  const std::string kernel = measures ? format("measure_hadamard<{}, {}>", stage, producer.transposed)
                                      : format("write_blocks<{}, {}>", stage, work.writer);
  launch(program, producer, kernel, work, grouping, 0,
         producer.halves * size_of(args->dtype) * kTileElements);
}

}  // namespace ng::ops

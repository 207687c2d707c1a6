#include "ops/statistics/statistics.h"

#include <algorithm>
#include <limits>

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

constexpr int kRecordThreads = 1024;

float largest_code(const Operand& operand) {
  if (operand.blocks == Blocks::kNvfp4) return kE2m1Max;
  return operand.is_quantized() ? largest_finite(operand.data.dtype) : std::numeric_limits<float>::infinity();
}

}  // namespace

void measure(Program& program, std::string_view op, const Tensor& x, const Groups& groups,
             const Measurement& measurement, const Tensor& records) {
  const auto& [codes, block_rows, block_cols] = measurement;
  const int64_t count = std::max<int64_t>(groups.count, 1);
  Check(op, "x", x).present().wide().min_rank(1);
  Check(op, "records", records).present().dtype(DType::kFloat64).shape({count, kStatistics}).contiguous();
  require(groups.count == 0 || groups.rows == x.rows(),
          "{}: x has shape {}, but groups.rows is {}. Set it to {}.", op, x.shape, groups.rows, x.rows());
  const auto [shorter, longer] = std::minmax(block_rows, block_cols);
  require((shorter == 0 && longer == 0) || (shorter > 0 && longer <= kLongestMeasuredBlock),
          "{}: block_rows is {} and block_cols {}. Pass two sizes from 1 to {}, or two zeros.", op,
          block_rows, block_cols, kLongestMeasuredBlock);
  const Tensor matrix = x.rank() == 2 ? x : as_matrix(program, x);

  Arguments<StatisticsParams> args;
  bind_matrix(args, args->x, op, matrix, groups);
  if (codes.operand) {
    bind_codes(args, args->codes, checked_codes(program, op, matrix, groups, codes));
    args->largest_code = largest_code(codes.operand);
  }
  args->block_rows = block_rows;
  args->block_cols = block_cols;
  args.bind(args->partials, program.temporary(DType::kFloat64, {args->x.tiles(), kStatistics}));
  args.bind(args->records, records);
  if (!program.target().cuda) return program.call(args, measure_cpu);
  constexpr const char* kFile = "ops/statistics/statistics.cu";
  program.launch({kFile, codes.operand ? "ng::measure_tiles<true>" : "ng::measure_tiles<false>",
                  args->x.tiles(), kStatisticsThreads},
                 {args});
  program.launch({kFile, format("ng::record_tiles<{}>", kRecordThreads), count, kRecordThreads}, {args});
}

}  // namespace ng::ops

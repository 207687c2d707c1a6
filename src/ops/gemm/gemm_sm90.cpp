#include "ops/gemm/gemm_sm90.h"

#include <algorithm>
#include <bit>

#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

constexpr int64_t kLeastSumBytes = int64_t{4} * kWindowBytes;
constexpr int64_t kLargestSize = int64_t{1} << 30;

bool have_its_formats(const Operand& a, const Operand& b, const Tensor& out) {
  if (!a.is_quantized()) return a.data.dtype == out.dtype && b.data.dtype == out.dtype;
  return is_fp8(b.data.dtype) &&
         (a.has_fp32_blocks() ? b.has_fp32_blocks() : a.blocks == Blocks::kNone && b.blocks == a.blocks);
}

double use_of(const Target& target, const Tensor& out) {
  const int64_t tiles = ceil_div(out.rows(), grouped::kTileRows) * ceil_div(out.cols(), grouped::kTileCols);
  const int64_t computed = round_up(tiles, target.multiprocessors) * grouped::kTileRows * grouped::kTileCols;
  return static_cast<double>(out.numel()) / static_cast<double>(computed);
}

void describe(GroupedProblem& problem, GroupedSide& side, const Operand& x) {
  side.dtype = x.data.dtype;
  side.transposed = !x.data.has_contiguous_rows();
  const Tensor runs = side.transposed ? x.data.transposed() : x.data;
  side.stride = runs.stride(0) * size_of(side.dtype);
  side.divisor = 1.0F;
  problem.args.bind(side.data, x.data);
  problem.aligned = problem.aligned && runs.has_aligned_rows() && side.stride % kVectorBytes == 0;
  if (x.has_fp32_blocks()) return problem.bind_scales(side, x);
  problem.args.bind(side.factors, x.scale_inv);
}

}  // namespace

std::optional<GroupedProblem> as_hopper_problem(Program& program, const Operand& a, const Operand& b,
                                                const Tensor& out, const GemmOptions& options,
                                                double least_use) {
  const Target& target = program.target();
  const int64_t k = a.data.cols();
  if (!target.cuda || options.addend || !have_its_formats(a, b, out) || out.numel() == 0 ||
      k * size_of(a.data.dtype) < kLeastSumBytes || std::max({out.rows(), out.cols(), k}) > kLargestSize ||
      use_of(target, out) < least_use) {
    return std::nullopt;
  }
  GroupedProblem problem{.row_tiles = ceil_div(out.rows(), kGroupTile),
                         .length = k,
                         .aligned = true,
                         .has_bias = static_cast<bool>(options.bias),
                         .fast_accumulation = options.fast_accumulation};
  GroupedGemmParams& p = *problem.args;
  p.groups = {nullptr, 1, static_cast<int>(out.rows()), static_cast<int>(problem.row_tiles)};
  p.m = static_cast<int>(out.rows());
  p.k = static_cast<int>(k);
  describe(problem, p.a, a);
  describe(problem, p.b, b);
  problem.describe_out(out);
  if (!suits_hopper(target, problem)) return std::nullopt;
  problem.args.bind(p.bias, dense(program, options.bias, out.dtype));
  return problem;
}

// With a split accumulator or with blocks, cuBLASLt's tiles are at most 128x160, and cost more energy. With
// whole sums it is as fast. With blocks it takes only rows in eights, and would stage others in FP32.
bool gemm_on_hopper(Program& program, const Operand& a, const Operand& b, const Tensor& out,
                    const GemmOptions& options) {
  constexpr int64_t kLeastSum = 2048;
  const bool promotes = a.has_fp32_blocks() || (a.is_quantized() && !options.fast_accumulation);
  const bool staged = a.has_fp32_blocks() && out.rows() % kBlockRowPadding != 0;
  if (!staged && (!promotes || a.length() < kLeastSum)) return false;
  std::optional<GroupedProblem> problem = as_hopper_problem(program, a, b, out, options, staged ? 0.5 : 0.9);
  if (!problem) return false;
  problem->args.bind(problem->args->out, out);
  ProductPair* pair = options.pair;
  const bool leads = pair != nullptr && pair->after_first == 0;
  if (leads) {
    problem->overlap = grouped::Overlap::kLeads;
  } else if (pair != nullptr && pair->after_first == program.step_count()) {
    problem->overlap = grouped::Overlap::kFollows;
  }
  grouped_gemm_cuda(program, *problem);
  if (problem->overlap == grouped::Overlap::kFollows) program.overlap_last_steps();
  if (leads) pair->after_first = program.step_count();
  return true;
}

}  // namespace ng::ops

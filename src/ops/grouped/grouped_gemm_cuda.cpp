#include <algorithm>
#include <array>

#include "ops/grouped/grouped_gemm_backends.h"
#include "runtime/cuda/window.h"

namespace ng::ops {
namespace {

using grouped::Sums;

bool suits_window(int64_t stride) { return stride > 0 && stride < int64_t{1} << 32; }

Sums sums_of(const GroupedProblem& problem) {
  const GroupedSide& b = problem.args->b;
  if (problem.scaled) return b.height_bits > 0 ? Sums::kSquares : Sums::kRuns;
  return is_fp8(b.dtype) && !problem.fast_accumulation ? Sums::kPromoted : Sums::kWhole;
}

}  // namespace

bool suits_hopper(const Target& target, const GroupedProblem& problem) {
  const GroupedGemmParams& p = *problem.args;
  const bool types = is_fp8(p.a.dtype) ? !p.a.transposed && !p.b.transposed &&
                                             (p.a.dtype == DType::kE4M3 || p.b.dtype == DType::kE4M3)
                                       : p.a.dtype != DType::kFloat32;
  const int64_t tiles = (problem.row_tiles + p.groups.count) * ceil_div(p.n, grouped::kTileCols);
  return target.has_wgmma() && target.shared_memory >= grouped::kSharedBytes &&
         target.multiprocessors >= grouped::kCluster && types && problem.aligned && problem.aligned_out &&
         problem.length > 0 && tiles < int64_t{1} << 31 &&
         std::ranges::all_of(std::array{p.a.stride, p.b.stride, p.out_stride}, suits_window) &&
         (!p.a.transposed || p.over_rows ||
          p.groups.count == 1);  // Its groups would start anywhere in a row.
}

std::string hopper_config(const GroupedProblem& problem, bool paired) {
  const GroupedGemmParams& p = *problem.args;
  return format("ng::grouped::Config<{}, {}, {}, ng::grouped::Sums({}), {}, {}, {}, {}, {}>",
                kernel_type(p.a.dtype), kernel_type(p.b.dtype), kernel_type(p.out_dtype),
                static_cast<int>(sums_of(problem)), p.a.transposed, p.b.transposed, p.over_rows,
                problem.has_bias, paired);
}

void launch_on_hopper(Program& program, const GroupedProblem& problem, const char* file, std::string kernel,
                      std::vector<ArgumentBytes> further) {
  const Target& target = program.target();
  const GroupedGemmParams& p = *problem.args;
  const auto window = [&](const GroupedSide& side, int64_t lines) {
    return cuda::make_window(target, side.dtype, side.transposed ? grouped::kSumBox : grouped::kLineBox,
                             side.transposed ? lines : problem.length, side.stride);
  };
  Arguments<grouped::HopperParams> own;
  own->a = window(p.a, p.m);
  own->b = window(p.b, p.n);
  own->out = cuda::make_window(target, p.out_dtype, grouped::kOutBox, p.n, p.out_stride);
  own->overlap = problem.overlap;
  own.bind(own->taken, program.zeros(DType::kInt32, {1}));
  const int64_t tiles = problem.row_tiles * ceil_div(p.n, grouped::kTileCols);
  const int64_t clusters =
      std::min<int64_t>(ceil_div(tiles, grouped::kCluster), target.multiprocessors / grouped::kCluster);
  further.insert(further.begin(), {own, problem.args});
  program.launch(
      {file, std::move(kernel), clusters * grouped::kCluster, grouped::kThreads, grouped::kSharedBytes, true},
      std::move(further));
}

void grouped_gemm_cuda(Program& program, const GroupedProblem& problem) {
  if (suits_hopper(program.target(), problem)) {
    return launch_on_hopper(
        program, problem, "ops/grouped/grouped_gemm_sm90.cu",
        format("ng::grouped::multiply<{}, {}>", hopper_config(problem), problem.list_type()),
        {problem.list_argument()});
  }
  const GroupedGemmParams& p = *problem.args;
  const std::string kernel =
      format("ng::grouped::multiply_anywhere<{}, {}, {}, {}, {}, {}, {}, {}>", kernel_type(p.a.dtype),
             kernel_type(p.b.dtype), kernel_type(p.out_dtype), p.a.transposed, p.b.transposed, problem.scaled,
             problem.aligned, problem.list_type());
  program.launch({"ops/grouped/grouped_gemm.cu", kernel, problem.row_tiles * ceil_div(p.n, kPortableTile),
                  kPortableThreads},
                 {problem.args, problem.list_argument()});
}

}  // namespace ng::ops

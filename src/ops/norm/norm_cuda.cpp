#include <algorithm>

#include "ops/norm/norm_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kWidestResidentRow = 16384;

// How threads share the rows: ng::RowLayout in norm_rows.cuh.
struct RowLayout {
  int64_t width;  // Of a run.
  int64_t runs;   // That a thread holds in registers, or 0 if it reads them again for each sweep.
  int64_t team;   // Threads to a row.
  int64_t teams;  // To a block.

  int threads() const { return static_cast<int>(team * teams); }
  std::string name() const { return format("ng::RowLayout<{}, {}, {}, {}>", width, runs, team, teams); }
};

RowLayout choose_layout(int64_t cols, bool aligned, int64_t runs_wanted) {
  const int64_t width = aligned && cols % 8 == 0 ? 8 : 1;
  const int64_t runs_in_row = std::max<int64_t>(cols / width, 1);
  if (runs_in_row > kWidestResidentRow / 8) return {width, 0, 512, 1};
  const int64_t team = std::min<int64_t>(round_up(ceil_div(runs_in_row, runs_wanted), kWarpSize), 512);
  return {width, ceil_div(runs_in_row, team), team, std::max<int64_t>(256 / team, 1)};
}

int64_t usable_multiprocessors(const Target& target, const NormShape& shape) {
  return std::max(target.multiprocessors - shape.sm_margin, 1);
}

}  // namespace

Launch norm_rows_launch(const Target& target, const NormParams& p, const NormShape& shape) {
  const RowLayout layout = choose_layout(p.cols, shape.aligned, 4);
  // A block for each few rows balances best. A margin needs a grid that is resident at once.
  const int64_t most_blocks = shape.sm_margin == 0
                                  ? int64_t{1} << 30
                                  : usable_multiprocessors(target, shape) * (1024 / layout.threads());
  return {
      "ops/norm/norm.cu",
      format("ng::norm_rows<{}, {}, {}, {}, {}, {}, {}>", kernel_type(p.x.dtype), kernel_type(p.gamma.dtype),
             shape.rms, shape.has_beta, shape.has_y, shape.has_amax, layout.name()),
      std::min(ceil_div(p.rows, layout.teams), most_blocks),
      layout.threads(),
      0,
      true};
}

Launch norm_backward_launch(const Target& target, NormParams& p, const NormShape& shape) {
  const RowLayout layout = choose_layout(p.cols, shape.aligned, 2);
  // Threads that a multiprocessor's registers hold. More blocks would only add partial sums.
  const int resident_threads = shape.rms && size_of(p.x.dtype) == 2 ? 768 : 512;
  const int resident_blocks = std::max(resident_threads / layout.threads(), 1);
  const int64_t blocks =
      std::min(ceil_div(p.rows, layout.teams), usable_multiprocessors(target, shape) * resident_blocks);
  p.partial_rows = blocks * layout.teams;
  return {"ops/norm/norm_backward.cu",
          format("ng::norm_backward<{}, {}, {}, {}, {}, {}>", kernel_type(p.x.dtype),
                 kernel_type(p.gamma.dtype), shape.rms, shape.has_residual, layout.name(), resident_blocks),
          blocks,
          layout.threads(),
          0,
          true};
}

}  // namespace ng::ops

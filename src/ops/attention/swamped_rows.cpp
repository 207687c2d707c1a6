#include "ops/attention/swamped_rows.h"

#include <algorithm>
#include <limits>

#include "ops/attention/heads.h"
#include "ops/attention/swamped_rows_params.h"

namespace ng::ops {
namespace {

void clear_on_cpu(const SwampedRowsParams& p) {
  for (int64_t index = 0; index < p.count; ++index) {
    if (p.log_sum_exp[index] < kLeastLogSumExp) {
      p.log_sum_exp[index] = p.cleared;
      std::fill_n(p.head_of(index), p.words, uint16_t{0});
    }
  }
}

}  // namespace

void clear_swamped_rows(Program& program, const AttentionPass& pass) {
  const Tensor& out = pass.out;
  if (out.numel() == 0) return;
  const int64_t words_per_element = size_of(out.dtype) / 2;
  Arguments<SwampedRowsParams> args;
  *args = {.count = pass.log_sum_exp.numel(),
           .heads = out.size(2),
           .queries = out.size(1),
           .words = out.cols() * words_per_element,
           .words_per_element = words_per_element,
           .cleared = pass.is_part ? -std::numeric_limits<float>::infinity() : 0};
  args.bind(args->log_sum_exp, pass.log_sum_exp);
  bind_heads(args, args->out, out);
  if (!program.target().cuda) return program.call(args, clear_on_cpu);
  program.launch({"ops/attention/swamped_rows.cu", "ng::clear_swamped_rows",
                  ceil_div(args->count, kSwampedRowThreads), kSwampedRowThreads},
                 {args});
}

}  // namespace ng::ops

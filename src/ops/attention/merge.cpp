#include "ops/attention/merge.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/checks.h"
#include "ops/attention/heads.h"
#include "ops/attention/merge_params.h"
#include "ops/copy/copy.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int64_t kRun = 8;

void merge_cpu(const MergeParams& p) {
  cpu::parallel_rows(p.count, p.size, [&](int64_t begin, int64_t end) {
    std::vector<float> part(p.size);
    std::vector<float> total(p.size);
    for (int64_t index = begin; index < end; ++index) {
      const MergedHead head(p, index);
      if (!head.changes) continue;
      p.log_sum_exp[head.statistic] = head.log_sum_exp;
      cpu::load(p.part.first.data, p.part.first.dtype, head.part, p.size, part.data());
      cpu::load(p.out.first.data, p.out.first.dtype, head.out, p.size, total.data());
      for (int64_t col = 0; col < p.size; ++col) total[col] = head.merged(total[col], part[col]);
      cpu::store(p.out.first.data, p.out.first.dtype, head.out, p.size, total.data());
    }
  });
}

void check(std::string_view op, const AttentionResults& part, const Tensor& skipped,
           const AttentionResults& total) {
  Check(op, "part_out", part.out).present().wide().rank(4);
  const Dims& shape = part.out.shape;
  const Dims statistics{shape[0], shape[2], shape[1]};
  Check(op, "out", total.out).present().wide().shape(shape).writable();
  Check(op, "part_log_sum_exp", part.log_sum_exp)
      .present()
      .dtype(DType::kFloat32)
      .shape(statistics)
      .contiguous();
  Check(op, "log_sum_exp", total.log_sum_exp).present().like(part.log_sum_exp).contiguous();
  Check(op, "skipped", skipped).dtype(DType::kUInt8).shape({shape[0], shape[1]});
}

}  // namespace

void merge_attention(Program& program, std::string_view op, const AttentionResults& part,
                     const Tensor& skipped, const AttentionResults& total) {
  check(op, part, skipped, total);
  if (total.log_sum_exp.numel() == 0) return;
  const Tensor added = part.out.has_contiguous_rows() ? part.out : dense(program, part.out);
  const bool is_in_place = total.out.has_contiguous_rows();
  const Tensor out = is_in_place ? total.out : dense(program, total.out);
  const int64_t run = added.has_aligned_rows() && out.has_aligned_rows() && out.cols() % kRun == 0 ? kRun : 1;

  Arguments<MergeParams> args;
  *args = {
      .count = total.log_sum_exp.numel(),
      .heads = out.size(2),
      .queries = out.size(1),
      .size = out.cols(),
      .lanes = static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(out.cols() / run), kWarpSize))};
  bind_heads(args, args->part, added);
  args.bind(args->part_log_sum_exp, part.log_sum_exp);
  args.bind(args->skipped, skipped.is_contiguous() ? skipped : dense(program, skipped));
  bind_heads(args, args->out, out);
  args.bind(args->log_sum_exp, total.log_sum_exp);
  if (program.target().cuda) {
    const std::string kernel =
        format("ng::merge_attention<{}, {}, {}>", kernel_type(added), kernel_type(out), run);
    program.launch(
        {"ops/attention/merge.cu", kernel, ceil_div(args->count, kJoinThreads / args->lanes), kJoinThreads},
        {args});
  } else {
    program.call(args, merge_cpu);
  }
  if (!is_in_place) copy(program, out, total.out);
}

}  // namespace ng::ops

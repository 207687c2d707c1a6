#include "ops/optimizer/qk_clip.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/optimizer/qk_clip_params.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/optimizer/qk_clip.cu";

void qk_clip_cpu(const QkClipParams& p) {
  cpu::parallel_for(int64_t{p.count} * p.most_heads, [&](int64_t task) {
    const ClippedPart& part = p.parts[task / p.most_heads];
    const auto head = static_cast<int>(task % p.most_heads);
    const float factor = head < part.heads ? part.factor(head, p.threshold) : 1;
    if (factor == 1) return;
    dispatch_float(part.dtype, [&]<class T>(T) {
      for (int row = 0; row < part.head_size; ++row) {
        for (int64_t col = 0; col < part.cols; ++col) {
          T& element = static_cast<T*>(part.data)[part.start_of(head, row) + col * part.col_stride];
          element = from_float<T>(to_float(element) * factor);
        }
      }
    });
  });
}

void check(std::string_view op, const HeadRows& part) {
  Check(op, part.name, part.tensor).present().wide().min_rank(1).writable();
  if (part.tensor.rank() > 1) Check(op, part.name, part.tensor).rank(2);
  Check(op, "max_logit", part.max_logit).present().dtype(DType::kFloat32).rank(1).contiguous();
  const int64_t heads = part.max_logit.numel();
  require(part.kv_heads > 0 && heads > 0 && heads % part.kv_heads == 0,
          "{}: max_logit has {} heads, and kv_heads is {}. Pass a positive divisor of the heads.", op, heads,
          part.kv_heads);
  const int64_t rows = part.tensor.size(0);
  const auto within = [&](int64_t value) { return value >= 0 && value <= std::min<int64_t>(rows, 1 << 30); };
  const int64_t in_group = part.keys ? 1 : heads / part.kv_heads;
  require(
      within(part.head_size) && within(part.first_row) && within(part.group_rows) &&
          part.group_rows >= in_group * part.head_size &&
          part.first_row + (part.kv_heads - 1) * part.group_rows + in_group * part.head_size <= rows,
      "{}: {} has {} rows, which do not hold {} groups of {} heads of size {}, {} rows apart from row {} on. "
      "Pass the projection that made these heads.",
      op, part.name, rows, part.kv_heads, in_group, part.head_size, part.group_rows, part.first_row);
}

float exponent_of(const HeadRows& part, float alpha) {
  const float of_queries = part.max_logit.numel() == part.kv_heads ? alpha : 1;
  return part.keys ? 1 - of_queries : of_queries;
}

void plan(Program& program, float threshold, float alpha, std::span<const HeadRows> parts) {
  Arguments<QkClipParams> args;
  args->threshold = threshold;
  for (const HeadRows& given : parts) {
    const Tensor& tensor = given.tensor;
    const auto heads = static_cast<int>(given.max_logit.numel());
    ClippedPart& part = args->parts[args->count++];
    part = {.cols = tensor.rank() == 2 ? tensor.cols() : 1,
            .row_stride = tensor.stride(0),
            .col_stride = tensor.stride(-1),
            .group_rows = given.group_rows,
            .heads = heads,
            .heads_in_group = static_cast<int>(heads / given.kv_heads),
            .head_size = static_cast<int>(given.head_size),
            .exponent = exponent_of(given, alpha),
            .dtype = tensor.dtype};
    args.bind(part.data, tensor.slice(0, given.first_row, tensor.size(0) - given.first_row));
    args.bind(part.max_logit, given.max_logit);
    args->most_heads = std::max(args->most_heads, heads);
  }
  if (!program.target().cuda) return program.call(args, qk_clip_cpu);
  program.launch({kFile, "ng::qk_clip", int64_t{args->count} * args->most_heads * kClipSlices, kClipThreads},
                 {args});
}

}  // namespace

void qk_clip(Program& program, std::string_view op, float threshold, float alpha,
             std::span<const HeadRows> parts) {
  require(threshold > 0, "{}: the threshold is {}. Pass a positive number.", op, threshold);
  require(alpha >= 0 && alpha <= 1, "{}: alpha is {}. Pass a number from 0 to 1.", op, alpha);
  std::vector<HeadRows> changed;
  for (const HeadRows& part : parts) {
    check(op, part);
    if (exponent_of(part, alpha) > 0 && part.tensor.numel() > 0) changed.push_back(part);
  }
  for (size_t first = 0; first < changed.size(); first += kClipParts) {
    plan(program, threshold, alpha,
         std::span(changed).subspan(first, std::min<size_t>(kClipParts, changed.size() - first)));
  }
}

void raise_max_logit(Program& program, std::string_view op, const Tensor& latest, const Tensor& running) {
  Check(op, "max_logit", running).present().dtype(DType::kFloat32).shape(latest.shape).contiguous();
  Arguments<RaiseMaxLogitParams> args;
  args->heads = latest.numel();
  args.bind(args->latest, latest);
  args.bind(args->running, running);
  if (program.target().cuda) {
    return program.launch({kFile, "ng::raise_max_logit", ceil_div(args->heads, kClipThreads), kClipThreads},
                          {args});
  }
  program.call(args, [](const RaiseMaxLogitParams& p) {
    for (int64_t head = 0; head < p.heads; ++head)
      p.running[head] = std::fmax(p.running[head], p.latest[head]);
  });
}

}  // namespace ng::ops

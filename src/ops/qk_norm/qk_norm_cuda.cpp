#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "ops/qk_norm/qk_norm_backends.h"

namespace ng::ops {
namespace {

constexpr int64_t kRunsInFlight = 4;
constexpr int kResidentBlocks = 2;  // Of the backward kernel, on a multiprocessor.

// How threads share the heads: ng::HeadLayout in head_rows.cuh.
struct HeadLayout {
  int64_t width;
  int64_t lanes;
  int64_t runs;
  int64_t bundle;

  std::string name() const { return format("ng::HeadLayout<{}, {}, {}, {}>", width, lanes, runs, bundle); }
};

HeadLayout choose_layout(const RopeParams& rope, const HeadShape& shape) {
  const int64_t head_size = std::max(rope.head_size.value, 1);
  // A run rotates whole or not at all, and its partners are in it or form another run.
  const int64_t stretch = std::gcd(head_size, rope.interleaved ? rope.rotated : rope.rotated / 2);
  const int64_t width = shape.aligned ? std::gcd(stretch, kVectorBytes / size_of(shape.dtype)) : 1;
  const int64_t lanes = std::min<int64_t>(std::bit_ceil(static_cast<uint32_t>(head_size / width)), kWarpSize);
  const int64_t runs = ceil_div(head_size / width, lanes);
  return {width, lanes, runs, std::max<int64_t>(kRunsInFlight / runs, 1)};
}

}  // namespace

Launch normalize_heads_launch(const Target& target, const RopeParams& rope, QkNormParams& p,
                              const HeadShape& shape) {
  const HeadLayout layout = choose_layout(rope, shape);
  int64_t tasks = 0;
  for (const int kind : {0, 1, 2}) {
    p.bundles[kind] = Divisor::of(ceil_div(p.heads[kind], layout.bundle));
    const int64_t warps = ceil_div(p.tokens, kWarpSize / layout.lanes) * p.bundles[kind].value;
    tasks += ceil_div(warps, kQkNormThreads / kWarpSize);
    if (tasks > std::numeric_limits<int32_t>::max() / (kQkNormThreads / kWarpSize)) {
      fail(Fault::kUnsupported, "QK norm: the input has {} tokens of {} heads. Split it.", p.tokens,
           p.heads[kind]);
    }
    p.task_ends[kind] = static_cast<int>(tasks);
  }
  // Each block leaves partial sums, so a grid that has any is resident at once.
  const int64_t blocks = shape.backward && shape.gamma
                             ? std::min<int64_t>(tasks, int64_t{target.multiprocessors} * kResidentBlocks)
                             : tasks;
  p.partial_rows = static_cast<int>(blocks);
  const bool rotates = rope.rotated > 0;
  const std::string steps =
      format("ng::HeadSteps<{}, {}, {}, {}, {}, {}>", kernel_type(shape.gamma), p.normalizes, p.centers,
             rotates, rotates && rope.interleaved, rotates && p.normalizes && !p.before_rope);
  const std::string arguments = format("{}, {}, {}", kernel_type(shape.dtype), steps, layout.name());
  return {"ops/qk_norm/qk_norm.cu",
          shape.backward ? format("ng::normalize_heads_backward<{}, {}>", arguments, kResidentBlocks)
                         : format("ng::normalize_heads<{}>", arguments),
          blocks, kQkNormThreads};
}

}  // namespace ng::ops

// When Hopper's own forward pass serves, and its launch.
#include <algorithm>

#include "ops/attention/sm90_forward_params.h"
#include "ops/attention/sm90_pass.h"

namespace ng::ops::sm90 {
namespace {

using namespace pipelined;

constexpr int64_t kSectionBytes = 16 << 20;  // Of keys and values, which L2 has to hold.
// Of an average job with heads of size 64. In longer ones, cuDNN is the faster.
constexpr int64_t kMostSmallSteps = 24;

// The jobs, and what they say of the work.
struct Plan {
  ForwardParams params;
  int64_t steps = 0;       // Of all jobs.
  int64_t most_steps = 0;  // Of one.

  Plan(const Target& target, const AttentionPass& pass)
      : params{.query_tiles = static_cast<int>(ceil_div(pass.query.size(1), kForwardQueries)),
               .heads = static_cast<int>(pass.query.size(0) * pass.query.size(2)),
               .reach = reach_of(pass)} {
    const auto queries = static_cast<int>(pass.query.size(1));
    for (int first = 0; first < queries; first += kForwardQueries) {
      const auto [begin, end] = params.seen_from(first, queries, static_cast<int>(pass.key.size(1)));
      steps += int64_t{end - begin} * params.heads;
      most_steps = std::max<int64_t>(most_steps, end - begin);
    }
    // The last section's short jobs have to outlast its longest.
    const int64_t wanted = ceil_div(2 * pass.key.numel() * size_of(pass.key.dtype), kSectionBytes);
    const int64_t sections =  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): there is a query.
        std::clamp<int64_t>(steps / (2 * most_steps * target.multiprocessors), 1, wanted);
    const int64_t group = pass.query.size(2) / pass.key.size(2);
    params.section = static_cast<int>(round_up(ceil_div(params.heads, sections), group));
  }

  int64_t jobs() const { return int64_t{params.heads} * params.query_tiles; }
};

}  // namespace

bool suits_forward(const Target& target, const AttentionPass& pass) {
  if (target.shared_memory < kForwardSharedBytes || !(pass.scale > 0) || pass.splits > 1) return false;
  const Plan plan(target, pass);
  const int64_t queries = pass.query.size(1);
  const ops::Window& window = pass.window;
  const bool is_narrow = window.left >= 0 && window.right >= 0 && window.left < kKeys - window.right;
  if (is_narrow || 4 * queries < 3 * round_up(queries, kForwardQueries))
    return false;  // Tiles would be empty.
  // The decoding kernel splits the keys of few queries, where a job would outlast a multiprocessor's share.
  const bool may_split = queries <= kForwardQueries && pass.splits == 0;
  if (may_split && plan.steps < plan.most_steps * target.multiprocessors) return false;
  return pass.query.cols() == 128 || plan.steps <= kMostSmallSteps * plan.jobs();
}

void plan_forward(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  const Target& target = program.target();
  const Plan plan(target, pass);
  Arguments<ForwardParams> own;
  *own = plan.params;
  own.bind(own->taken, program.zeros(DType::kInt32, {1}));
  Arguments<ForwardWindows> windows;
  *windows = {window_on(target, pass.query, kForwardQueries), window_on(target, pass.key, kKeys),
              window_on(target, pass.value, kKeys), window_on(target, pass.out, kWarpRows)};
  program.launch(
      {"ops/attention/sm90_forward.cu", instance("attend", pass.query),
       std::min<int64_t>(plan.jobs(), target.multiprocessors), kThreads, kForwardSharedBytes, true},
      {windows, args, own});
}

}  // namespace ng::ops::sm90

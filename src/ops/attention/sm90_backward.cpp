// When Hopper's own backward pass serves, and its launches.
#include <algorithm>
#include <limits>

#include "ops/attention/sm90_backward_params.h"
#include "ops/attention/sm90_pass.h"

namespace ng::ops::sm90 {
namespace {

using namespace pipelined;

// A tile of queries must meet so many tiles of keys on average, or the passes before and after cost more than
// the tiled kernels' two further products.
int64_t least_visits(const AttentionPass& pass) {
  if (pass.query.cols() == 64) return 2;
  return pass.window.left < 0 ? 4 : 8;
}

// The grid and the window, and what they say of the work.
struct Plan {
  BackwardParams params{};
  int height;
  int64_t steps = 0;       // Of all blocks.
  int64_t most_steps = 0;  // Of one.

  Plan(const Target& target, const AttentionPass& pass)
      : height(static_cast<int>(kTileElements / pass.query.cols())) {
    const auto queries = static_cast<int>(pass.query.size(1));
    const auto keys = static_cast<int>(pass.key.size(1));
    params = {.query_tiles = static_cast<int>(ceil_div(queries, height)),
              .key_tiles = static_cast<int>(ceil_div(keys, kKeys)),
              .lanes = static_cast<int>(pass.key.size(0) * pass.key.size(2)),
              .reach = reach_of(pass)};
    const int64_t group = pass.query.size(2) / pass.key.size(2);
    for (int first = 0; first < keys; first += kKeys) {
      const auto [begin, end] = params.seeing(first, height, queries, keys);
      steps += (end - begin) * group * params.lanes;
      most_steps = std::max(most_steps, (end - begin) * group);
    }
    // The fewer lanes run together, the more of their queries stay in L2. But the longest block of the last
    // section has to end with the rest.
    const int64_t sections = steps / std::max<int64_t>(most_steps * target.multiprocessors, 1);
    params.section = static_cast<int>(ceil_div(params.lanes, std::max<int64_t>(sections, 1)));
    params.first_wave = pass.window.left < 0 ? target.multiprocessors : std::numeric_limits<int>::max();
  }

  int64_t blocks() const { return int64_t{params.lanes} * params.key_tiles; }
};

}  // namespace

bool suits_backward(const Target& target, const AttentionPass& pass) {
  if (target.shared_memory < kBackwardSharedBytes || pass.deterministic) return false;
  const Plan plan(target, pass);
  const int64_t query_tiles = pass.query.size(0) * pass.query.size(2) * plan.params.query_tiles;
  // No block may take much longer than a multiprocessor's share.
  return plan.steps >= least_visits(pass) * query_tiles &&
         4 * plan.steps >= 3 * plan.most_steps * target.multiprocessors;
}

void plan_backward(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  const Plan plan(program.target(), pass);
  const int64_t tiles = args->sequences * args->query_heads * plan.params.query_tiles;
  Arguments<BackwardParams> own;
  *own = plan.params;
  const Tensor sums = program.temporary(DType::kFloat32, {tiles, kTileElements});
  own.bind(own->query_sums, sums);
  own.bind(own->statistics, program.temporary(DType::kFloat32, {tiles, 2, plan.height}));
  own.bind(own->states, program.temporary(DType::kInt32, {tiles}));
  const auto window = [&](const Tensor& heads, int rows) { return window_on(program.target(), heads, rows); };
  Arguments<BackwardWindows> windows;
  *windows = {window(pass.query, plan.height),
              window(pass.key, kKeys),
              window(pass.value, kKeys),
              window(pass.grad_out, plan.height),
              window(pass.gradients.key, kWarpRows),
              window(pass.gradients.value, kWarpRows)};

  const auto kernel = [&](const char* name) { return instance(name, pass.query); };
  const char* around = "ops/attention/sm90_backward_queries.cu";
  program.launch({around, kernel("prepare_queries"), tiles, kAroundThreads, 0, true}, {args, own});
  program.launch({"ops/attention/sm90_backward.cu", kernel("differentiate"), plan.blocks(), kThreads,
                  kBackwardSharedBytes, true},
                 {windows, args, own});
  if (pass.gradients.query_sums != nullptr) {
    *pass.gradients.query_sums = {sums, pass.query.shape, pass.scale};
  } else {
    program.launch({around, kernel("finish_queries"), tiles, kAroundThreads, 0, true}, {args, own});
  }
}

}  // namespace ng::ops::sm90

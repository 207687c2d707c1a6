#include "ops/quantize/scale_update.h"

#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "ops/quantize/scale_update_params.h"

namespace ng::ops {
namespace {

// A launch's cost grows with the size of its parameters, so a few states take a short table.
constexpr size_t kShortTable = 64;
constexpr size_t kLongTable = 1024;

template <int kCapacity>
void update_scales_cpu(const ScaleUpdateParams<kCapacity>& p) {
  for (const auto& state : std::span(p.states).first(p.count)) {
    for (int slot = 0; slot < state.slots; ++slot) {
      const auto history = [&](int64_t row) -> float& { return state.history[row * state.slots + slot]; };
      const float newest = history(0);
      if (newest == 0) continue;
      float largest = newest;
      for (int row = 1; row < state.length; ++row) {
        largest = std::fmax(largest, history(row));
        history(row) = row + 1 < state.length ? history(row + 1) : newest;
      }
      history(0) = 0;
      state.scale[slot] = scale_for(p.most_recent ? newest : largest, p.target, state.scale[slot]);
    }
  }
}

template <int kCapacity>
void plan(Program& program, const ScaleUpdate& update, std::span<const ScaleState> states) {
  Arguments<ScaleUpdateParams<kCapacity>> args;
  args->target = largest_finite(update.format) * std::exp2(-update.margin);
  args->most_recent = update.most_recent;
  for (const auto& [scale, history] : states) {
    auto& state = args->states[args->count++];
    args.bind(state.scale, scale);
    args.bind(state.history, history);
    state.length = static_cast<int>(history.rows());
    state.slots = static_cast<int>(history.cols());
    args->most_slots = std::max(args->most_slots, state.slots);
  }
  if (!program.target().cuda) return program.call(args, update_scales_cpu<kCapacity>);
  program.launch({"ops/quantize/scale_update.cu", format("ng::update_scales<{}>", kCapacity),
                  int64_t{args->count} * args->most_slots, kScaleUpdateThreads},
                 {args});
}

}  // namespace

void update_scales(Program& program, std::string_view op, const ScaleUpdate& update,
                   std::span<const ScaleState> states) {
  require(is_fp8(update.format), "{}: the format is {}. Pass float8_e4m3fn or float8_e5m2.", op,
          update.format);
  require(std::isfinite(update.margin), "{}: margin is {}. Pass a finite number.", op, update.margin);
  for (const auto& [scale, history] : states) {
    Check(op, "amax_history", history).present().dtype(DType::kFloat32).rank(2).contiguous();
    require(history.rows() > 0 && history.numel() < int64_t{1} << 31,
            "{}: amax_history has shape {}. Pass at least one row, and fewer than 2^31 elements.", op,
            history.shape);
    Check(op, "scale", scale).present().dtype(DType::kFloat32).shape({history.cols()}).contiguous();
  }
  if (states.size() <= kShortTable) return plan<kShortTable>(program, update, states);
  for (size_t first = 0; first < states.size(); first += kLongTable) {
    plan<kLongTable>(program, update, states.subspan(first, std::min(kLongTable, states.size() - first)));
  }
}

}  // namespace ng::ops

// Chooses among the direct convolutions' kernels, and sizes their grids.
#include <algorithm>
#include <bit>

#include "ops/conv/conv_backends.h"
#include "ops/conv/operands.h"
#include "ops/conv/team_params.h"

namespace ng::ops {
namespace {

// These fill a sector with each time, and have 128 registers each.
constexpr int kTeamWarps = 16;

// How a kind of kernel likes its spans, in tiles or in groups of steps. Longer ones spread the cost of
// loading a filter and of leaving its gradient; shorter ones fill the GPU.
struct SpanRule {
  int64_t least;
  int64_t most;
  int64_t warps_per_multiprocessor;
};

constexpr SpanRule kShortForwardTiles{2, 2, 1};
constexpr SpanRule kLongForwardTiles{2, 4, 64};
constexpr SpanRule kBackwardTiles{4, 64, 24};
constexpr SpanRule kForwardGroups{2, 8, 64};
constexpr SpanRule kBackwardGroups{4, 32, 48};
// Short spans keep the blocks that run together close in memory, which few taps can afford.
constexpr int64_t kFewTaps = 4;
constexpr SpanRule kFewTapsForwardGroups{2, 3, 64};
constexpr SpanRule kFewTapsBackwardGroups{4, 16, 48};

// The units in a span, when `warps` side by side each have `units` to cover. Two hold any short filter.
int64_t units_per_span(const Target& target, SpanRule rule, int64_t warps, int64_t units) {
  const int64_t wanted = ceil_div(rule.warps_per_multiprocessor * target.multiprocessors, warps);
  const int64_t spans = ceil_div(units, std::clamp(ceil_div(units, wanted), rule.least, rule.most));
  return std::max(ceil_div(units, spans), int64_t{2});
}

// The first template arguments of a kernel that applies a long filter, and the taps that it takes at once.
struct LongFilter {
  std::string method;
  int64_t taps;
};

LongFilter long_filter(DType dtype, int64_t taps, bool packed) {
  taps = std::clamp<int64_t>(taps, 16, kMostTapsAtOnce);
  // A tensor core cannot leave out single products, and zero times NaN would carry it to the next sequence.
  if (size_of(dtype) == 2 && !packed) {
    return {format("ng::Toeplitz, {}", kernel_type(dtype)), round_up(taps, taps <= 64 ? 16 : 32)};
  }
  return {format("ng::Sliding, {}", kernel_type(dtype)), static_cast<int64_t>(std::bit_ceil<uint64_t>(taps))};
}

const char* name_of(Finish finish) {
  if (finish == Finish::kNone) return "ng::Finish::kNone";
  return finish == Finish::kSilu ? "ng::Finish::kSilu" : "ng::Finish::kSiluSlope";
}

int64_t span_count(const ConvExtent& extent) {
  return extent.batch * extent.channels.value * extent.spans.value;
}

void launch_columns(Program& program, const ConvMethod& method, const char* kernel,
                    const Arguments<ConvParams>& args) {
  program.launch({"ops/conv/column_conv.cu",
                  format("ng::{}<{}, {}, {}, {}, {}>", kernel, kernel_type(method.dtype), method.taps,
                         method.width, method.packed, name_of(args->finish)),
                  ceil_div(span_count(args->extent) / method.width, kColumnThreads), kColumnThreads},
                 {args});
}

void launch_short(Program& program, const ConvMethod& method, const char* kernel,
                  const Arguments<ConvParams>& args) {
  program.launch(
      {"ops/conv/short_conv.cu",
       format("ng::{}<{}, {}, {}>", kernel, kernel_type(method.dtype), method.taps, name_of(args->finish)),
       span_count(args->extent), kWarpSize},
      {args});
}

Team::Memory long_memory(DType dtype, int64_t taps, bool backward) {
  return [=](const Team& team) {
    return long_conv_team_bytes(team.warps, team.width, long_filter(dtype, taps, false).taps, backward);
  };
}

Team::Memory b2b_memory(DType dtype, int64_t projection_taps, int64_t mixer_taps, bool backward) {
  return [=](const Team& team) {
    return b2b_team_bytes(team.warps, team.width, projection_taps, long_filter(dtype, mixer_taps, false).taps,
                          backward);
  };
}

Team long_team(const Target& target, std::initializer_list<Tensor> signals, int64_t taps, bool backward) {
  const Tensor& x = *signals.begin();
  // Rows that are not aligned straddle sectors. A team of twice the size wastes less, if half the registers
  // will do.
  const bool doubles = vector_width(signals) == 1 && taps <= (backward ? 32 : 128);
  Team team = Team::choose(target, x, x.size(1), doubles ? 2 * kTeamWarps : kTeamWarps,
                           long_memory(x.dtype, taps, backward));
  // A stage holds the next tile, and not the samples for the next piece of a filter.
  if (taps > kMostTapsAtOnce) team.width = std::min(team.width, kStagedWidth / 2);
  team.fit(signals);
  return team;
}

// `last` is the end of the template arguments.
void launch_long(Program& program, const ConvMethod& method, bool backward, const std::string& last,
                 int64_t pieces, const Arguments<ConvParams>& args) {
  const LongFilter filter = long_filter(method.dtype, method.taps, method.packed);
  const std::string kernel =
      format("ng::{}<{}, {}, {}, {}, {}>", backward ? "long_conv_backward" : "long_conv", filter.method,
             filter.taps, method.packed, method.team.kernel_class(), last);
  program.launch(method.team.launch("ops/conv/long_conv.cu", kernel, args->extent, pieces,
                                    long_memory(method.dtype, method.taps, backward)),
                 {args});
}

void apply_long(Program& program, const ConvMethod& method, bool transposed,
                const Arguments<ConvParams>& args) {
  launch_long(program, method, false, format("{}, {}", transposed, name_of(args->finish)), 1, args);
}

}  // namespace

ConvExtent divide_rows(const Target& target, const Team& team, const Tensor& y, int64_t history,
                       bool backward, bool has_state) {
  if (!target.cuda) return extent_of(y, history, 0, y.size(2));
  const int64_t tile = kConvTileBytes / size_of(y.dtype);
  const int64_t begin = backward && has_state ? -round_up(history, tile) : 0;
  const int64_t tiles = ceil_div(y.size(2) - begin, tile);
  const SpanRule& forward = history < 64 ? kShortForwardTiles : kLongForwardTiles;
  // A team has a multiprocessor to itself, so only long spans hide its latency, forward as well.
  const SpanRule& rule = backward || !team.alone() ? kBackwardTiles : forward;
  return extent_of(y, history, begin, tile * units_per_span(target, rule, y.rows(), tiles));
}

ConvMethod ConvMethod::choose(const Target& target, const Tensor& x, int64_t taps, bool packed) {
  ConvMethod method{ConvKernel::kLong, taps, x.dtype, packed};
  if (!target.cuda) {
    method.kernel = ConvKernel::kCpu;
  } else if (taps <= kMostShortTaps && is_channel_last(x)) {
    method.kernel = ConvKernel::kColumns;
  } else if (taps <= kMostShortTaps && !packed) {
    method.kernel = ConvKernel::kShort;
  } else if (!packed) {
    method.team = Team::choose(target, x, x.size(1), kTeamWarps, long_memory(x.dtype, taps, true));
  }
  return method;
}

ConvExtent ConvMethod::divide(const Target& target, std::initializer_list<Tensor> signals, bool backward,
                              bool has_state) {
  const Tensor& x = *signals.begin();
  if (!team.alone()) team = long_team(target, signals, taps, backward);
  if (kernel != ConvKernel::kColumns) return divide_rows(target, team, x, taps - 1, backward, has_state);

  // Registers hold two windows forward, and four backward. More threads beat wider loads.
  const auto most = static_cast<int64_t>(std::bit_floor<uint64_t>((backward ? 8 : 16) / taps));
  int64_t bytes = std::clamp<int64_t>(most * size_of(dtype), 4, kVectorBytes);
  if (dtype == DType::kFloat64) bytes = size_of(dtype);
  width = std::min(static_cast<int>(bytes / size_of(dtype)), vector_width(signals));
  const SpanRule& few = backward ? kFewTapsBackwardGroups : kFewTapsForwardGroups;
  const SpanRule& many = backward ? kBackwardGroups : kForwardGroups;
  const int64_t groups =
      units_per_span(target, taps <= kFewTaps ? few : many, ceil_div(x.rows() / width, kWarpSize),
                     ceil_div(x.size(2), kColumnGroup));
  return extent_of(x, taps - 1, 0, kColumnGroup * groups);
}

void ConvMethod::forward(Program& program, const Arguments<ConvParams>& args) const {
  switch (kernel) {
    case ConvKernel::kCpu:
      return program.call(args, conv_cpu);
    case ConvKernel::kColumns:
      return launch_columns(program, *this, "column_conv", args);
    case ConvKernel::kShort:
      return launch_short(program, *this, "short_conv", args);
    case ConvKernel::kLong:
      return apply_long(program, *this, false, args);
  }
}

void ConvMethod::backward(Program& program, const Arguments<ConvParams>& args, bool wants_input,
                          bool wants_parameters) const {
  if (kernel == ConvKernel::kCpu) return program.call(args, conv_backward_cpu);
  if (kernel == ConvKernel::kColumns) return launch_columns(program, *this, "column_conv_backward", args);
  if (kernel == ConvKernel::kShort) return launch_short(program, *this, "short_conv_backward", args);

  const int64_t pieces = ceil_div(taps, kMostTapsAtOnce);
  const bool together = wants_input && wants_parameters && pieces == 1;
  if (wants_input && !together) apply_long(program, *this, true, args);
  if (wants_parameters) launch_long(program, *this, true, format("{}", together), pieces, args);
}

Team choose_b2b_team(const Target& target, const Tensor& x, int64_t projection_taps, int64_t mixer_taps,
                     bool backward) {
  return Team::choose(target, x, x.size(1) / 3, kTeamWarps,
                      b2b_memory(x.dtype, projection_taps, mixer_taps, backward));
}

void b2b_cuda(Program& program, const Team& team, const Arguments<B2bParams>& args, bool backward) {
  const LongFilter mixer = long_filter(args->dtype, args->mixer.taps, false);
  const std::string kernel = format("ng::{}<{}, {}, {}, {}>", backward ? "b2b_backward" : "b2b", mixer.method,
                                    args->projection.taps, mixer.taps, team.kernel_class());
  program.launch(team.launch("ops/conv/b2b.cu", kernel, args->extent, 1,
                             b2b_memory(args->dtype, args->projection.taps, args->mixer.taps, backward)),
                 {args});
}

}  // namespace ng::ops

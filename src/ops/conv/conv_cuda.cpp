// Chooses among the direct convolutions' kernels, and sizes their grids.
#include <algorithm>
#include <bit>
#include <numeric>

#include "ops/conv/conv_backends.h"
#include "ops/conv/operands.h"

namespace ng::ops {
namespace {

constexpr int kWarp = 32;

// How a kind of kernel likes its spans, in tiles or in groups of steps. Longer ones spread the cost of
// loading a filter and of leaving its gradient; shorter ones fill the GPU.
struct SpanRule {
  int64_t least;
  int64_t most;
  int64_t warps_per_multiprocessor;
};

constexpr SpanRule kShortForwardTiles{2, 2, 1};
constexpr SpanRule kLongForwardTiles{2, 4, 64};
constexpr SpanRule kBackwardTiles{4, 64, 48};
constexpr SpanRule kForwardGroups{2, 8, 64};
constexpr SpanRule kBackwardGroups{4, 32, 48};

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
       span_count(args->extent), kWarp},
      {args});
}

bool suits_a_team(const Target& target, const Tensor& x, int64_t taps) {
  return size_of(x.dtype) == 2 && x.size(1) % kTeamChannels == 0 && taps <= kMostTapsAtOnce &&
         team_shared_memory(2, long_filter(x.dtype, taps, false).taps) <= target.shared_memory;
}

// `last` is the end of the template arguments.
void launch_long(Program& program, const ConvMethod& method, const char* kernel, const std::string& last,
                 int strips, int64_t pieces, const Arguments<ConvParams>& args) {
  const LongFilter filter = long_filter(method.dtype, method.taps, method.packed);
  const int warps = method.kernel == ConvKernel::kLongColumns ? kTeamChannels : 1;
  program.launch(
      {"ops/conv/long_conv.cu",
       format("ng::{}<{}, {}, {}, {}, {}>", kernel, filter.method, filter.taps, method.packed, warps, last),
       span_count(args->extent) / warps * pieces, kWarp * warps,
       warps == 1 ? 0 : team_shared_memory(strips, filter.taps)},
      {args});
}

void apply_long(Program& program, const ConvMethod& method, bool transposed,
                const Arguments<ConvParams>& args) {
  launch_long(program, method, "long_conv", format("{}, {}", transposed, name_of(args->finish)), 1, 1, args);
}

}  // namespace

ConvExtent divide_rows(const Target& target, const Tensor& y, int64_t history, bool backward,
                       bool has_state) {
  if (!target.cuda) return extent_of(y, history, 0, y.size(2));
  const int64_t tile = kConvTileBytes / size_of(y.dtype);
  const int64_t begin = backward && has_state ? -round_up(history, tile) : 0;
  const int64_t tiles = ceil_div(y.size(2) - begin, tile);
  const SpanRule& forward = history < 64 ? kShortForwardTiles : kLongForwardTiles;
  return extent_of(y, history, begin,
                   tile * units_per_span(target, backward ? kBackwardTiles : forward, y.rows(), tiles));
}

ConvMethod ConvMethod::choose(const Target& target, const Tensor& x, int64_t taps, bool packed) {
  ConvMethod method{ConvKernel::kLong, taps, x.dtype, packed};
  const bool channel_last = x.size(1) > 1 && x.stride(1) == 1 && (x.size(2) == 1 || x.stride(2) != 1);
  if (!target.cuda) {
    method.kernel = ConvKernel::kCpu;
  } else if (taps <= kMostShortTaps && channel_last) {
    method.kernel = ConvKernel::kColumns;
  } else if (channel_last && !packed && suits_a_team(target, x, taps)) {
    method.kernel = ConvKernel::kLongColumns;
  } else if (taps <= kMostShortTaps && !packed) {
    method.kernel = ConvKernel::kShort;
  }
  return method;
}

ConvExtent ConvMethod::divide(const Target& target, std::initializer_list<Tensor> signals, bool backward,
                              bool has_state) {
  const Tensor& x = *signals.begin();
  // A team has a multiprocessor to itself, so only long spans hide its latency, forward as well.
  if (kernel == ConvKernel::kLongColumns)
    return divide_rows(target, x, taps - 1, true, backward && has_state);
  if (kernel != ConvKernel::kColumns) return divide_rows(target, x, taps - 1, backward, has_state);

  // Registers hold two windows forward, and four backward. More threads beat wider loads.
  const auto most = static_cast<int64_t>(std::bit_floor<uint64_t>((backward ? 8 : 16) / taps));
  int64_t bytes = std::clamp<int64_t>(most * size_of(dtype), 4, kVectorBytes);
  if (dtype == DType::kFloat64) bytes = size_of(dtype);
  for (const Tensor& signal : signals) {
    if (signal)
      bytes = std::gcd(std::gcd(bytes, signal.transposed().row_alignment()), x.size(1) * size_of(dtype));
  }
  width = static_cast<int>(bytes / size_of(dtype));
  const int64_t groups = units_per_span(target, backward ? kBackwardGroups : kForwardGroups,
                                        ceil_div(x.rows() / width, kWarp), ceil_div(x.size(2), kColumnGroup));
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
    case ConvKernel::kLongColumns:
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
  if (wants_parameters)
    launch_long(program, *this, "long_conv_backward", format("{}", together), 2, pieces, args);
}

void b2b_cuda(Program& program, const Arguments<B2bParams>& args, bool backward) {
  const LongFilter mixer = long_filter(args->dtype, args->mixer.taps, false);
  program.launch({"ops/conv/b2b.cu",
                  format("ng::{}<{}, {}, {}>", backward ? "b2b_backward" : "b2b", mixer.method,
                         args->projection.taps, mixer.taps),
                  span_count(args->extent), kWarp},
                 {args});
}

}  // namespace ng::ops

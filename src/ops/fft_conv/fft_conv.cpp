#include "ops/fft_conv/fft_conv.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/conv/filter.h"
#include "ops/copy/copy.h"
#include "ops/fft_conv/windows.h"

namespace ng::ops {
namespace {

// Lanes that run down an image's columns cost about this many times as much.
constexpr double kTransposedCost = 2;

void check(std::string_view op, const FftConv& problem) {
  const Tensor& x = problem.x;
  const Tensor& weight = problem.weight;
  const int axes = problem.kind == FftConvKind::kCentred2d ? 2 : 1;
  Check(op, "x", x).present().real().rank(2 + axes);
  if (problem.kind == FftConvKind::kCausal) return check_filter(op, "weight", weight, x, x.size(1));

  Check(op, "weight", weight).present();
  check_parameter(op, "weight", weight, x);
  const bool has_batch = weight.rank() == 2 + axes;
  require(
      has_batch || weight.rank() == 1 + axes,
      "{}: weight has shape {}. Pass a tensor with {} dimensions, or with {} for a filter for each sample.",
      op, weight.shape, 1 + axes, 2 + axes);
  require(!has_batch || weight.size(0) == 1 || weight.size(0) == x.size(0),
          "{}: weight has shape {}, but the batch is {}. Pass filters for each sample, or one set for all.",
          op, weight.shape, x.size(0));
  const int64_t groups = weight.size(-1 - axes);
  require(groups == x.size(1) || (groups > 0 && x.size(1) % groups == 0),
          "{}: weight has shape {}, but there are {} channels. Pass a filter for each channel, or for each "
          "of some equal groups of them.",
          op, weight.shape, x.size(1));
  require(weight.size(-1) > 0 && weight.size(-axes) > 0,
          "{}: weight has shape {}. Pass a filter with one tap or more.", op, weight.shape);
}

// Gives the operands their six axes.
ConvOperands arranged(const ConvOperands& operands) {
  const Tensor& x = operands.x;
  const Tensor& weight = operands.weight;
  const bool has_batch = weight.rank() == x.rank();
  const int64_t sets = has_batch ? weight.size(0) : 1;
  const int64_t groups = weight.size(has_batch ? 1 : 0);
  const int64_t width = x.rank() == 4 ? x.size(3) : 1;
  const int64_t filter_width = x.rank() == 4 ? weight.size(-1) : 1;
  const auto signal = [&](const Tensor& tensor) {
    if (!tensor) return tensor;
    return tensor.view({sets, x.size(0) / sets, groups, x.size(1) / groups, x.size(2), width})
        .transposed(1, 2);
  };
  const auto filter = [&](const Tensor& tensor) {
    if (!tensor) return tensor;
    return tensor.view({sets, groups, 1, 1, weight.size(has_batch ? 2 : 1), filter_width});
  };
  return {signal(x),
          filter(weight),
          signal(operands.y),
          signal(operands.grad_y),
          signal(operands.grad_x),
          filter(operands.grad_weight)};
}

// Drops the taps along an axis that reach no output.
ConvAxis crop(ConvOperands& operands, int axis, bool centred) {
  const int64_t length = operands.x.size(axis);
  const int64_t taps = operands.weight.size(axis);
  const int64_t shift = centred ? taps / 2 : 0;
  const int64_t first = std::max<int64_t>(shift - length + 1, 0);
  const int64_t count = std::min(taps, shift + length) - first;
  for (Tensor* filter : {&operands.weight, &operands.grad_weight}) {
    if (*filter) *filter = filter->slice(axis, first, count);
  }
  return {length, count, shift - first};
}

void plan(Program& program, std::string_view op, FftConvKind kind, const ConvOperands& given) {
  with_contiguous_signals(program, op, given, [&](const ConvOperands& staged) {
    ConvOperands operands = arranged(staged);
    const ConvAxis down = crop(operands, 4, kind != FftConvKind::kCausal);
    const ConvAxis across = crop(operands, 5, kind != FftConvKind::kCausal);
    if (given.grad_weight && operands.grad_weight.numel() < given.grad_weight.numel())
      fill_zero(program, given.grad_weight);

    const int64_t signals = operands.x.size(2) * operands.x.size(3);
    const int most_log = most_kernel_log(program.target(), given.x.dtype);
    Tiling tiling = choose_tiling(down, across, signals, most_log);
    if (across.length > down.length) {
      if (const Tiling other = choose_tiling(across, down, signals, most_log);
          other.cost * kTransposedCost < tiling.cost) {
        tiling = other;
        for (Tensor* tensor : {&operands.x, &operands.weight, &operands.y, &operands.grad_y, &operands.grad_x,
                               &operands.grad_weight}) {
          if (*tensor) *tensor = tensor->transposed();
        }
      }
    }
    convolve(program, op, tiling, operands);
  });
}

}  // namespace

void fft_conv(Program& program, std::string_view op, const FftConv& problem, const Tensor& y) {
  check(op, problem);
  Check(op, "y", y).present();
  plan(program, op, problem.kind, {.x = problem.x, .weight = problem.weight, .y = y});
}

void fft_conv_backward(Program& program, std::string_view op, const FftConv& problem, const Tensor& grad_y,
                       const Tensor& grad_x, const Tensor& grad_weight) {
  check(op, problem);
  Check(op, "grad_y", grad_y).present();
  plan(program, op, problem.kind,
       {.x = problem.x,
        .weight = problem.weight,
        .grad_y = grad_y,
        .grad_x = grad_x,
        .grad_weight = grad_weight});
}

}  // namespace ng::ops

#include "ops/fft_conv/windows.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

int ceil_log2(int64_t value) { return std::bit_width(static_cast<uint64_t>(value - 1)); }

// The time of a transform: its levels, and its share of loads and stores. Past 2^13 points spectra no longer
// fit on the chip, and past 2^14 windows cross memory several times.
double transform_cost(int log_size) {
  const double points = static_cast<double>(int64_t{1} << log_size);
  if (log_size > 14) return points * (log_size + 30);
  return points * (log_size + (log_size == 14 ? 10 : 6));
}

Tensor contiguous_stand_in(Program& program, const Tensor& signal) {
  return !signal || signal.has_contiguous_rows() ? signal : program.temporary(signal.dtype, signal.shape);
}

}  // namespace

Tiling choose_tiling(const ConvAxis& rows, const ConvAxis& cols, int64_t signals) {
  const int log_pitch = ceil_log2(cols.period());
  Tiling best{.cost = std::numeric_limits<double>::infinity()};
  for (int log_size = kLeastFftLog;; ++log_size) {
    // A thread's points must be whole rows apart.
    if (log_size - fft_radix_log(log_size, sizeof(float)) < log_pitch) continue;
    const int64_t height = int64_t{2} << (log_size - log_pitch);
    if (height < rows.taps) continue;
    const bool chunked = height < rows.period();
    const int64_t hop = chunked ? height - rows.taps + 1 : rows.length;
    const int64_t chunks = ceil_div(rows.length, hop);
    const double cost = transform_cost(log_size) * (2 * static_cast<double>(signals * chunks) + 1);
    if (cost < best.cost) {
      const bool lower_half = !chunked && log_pitch == 0 && rows.shift == 0 && 2 * rows.length <= height;
      best = {rows, cols, {log_size, log_pitch, hop, chunks, lower_half}, chunked, cost};
    }
    if (!chunked) return best;
  }
}

void convolve(Program& program, std::string_view op, const Tiling& tiling, const ConvOperands& operands,
              bool accumulate) {
  const ConvAxis& rows = tiling.rows;
  const int64_t col_shift = tiling.cols.shift;
  Product product{.windows = tiling.windows, .filter = {operands.weight}};
  if (operands.y) {
    // The window reaches back to the first sample that its chunk needs. A whole signal has only zeros there.
    const int64_t history = tiling.chunked ? rows.taps - 1 - rows.shift : 0;
    product.input = {operands.x, history};
    product.output = {operands.y, history + rows.shift, col_shift, true};
  } else {
    // A chunk of x meets all of grad_y that it fed, so both gradients come from one transform of grad_y.
    product.input = {operands.grad_y, rows.shift, col_shift};
    product.output = {operands.grad_x, 0, 0, true};
    product.partner = {operands.x, 0, 0, true};
    product.grad_filter = {operands.grad_weight};
    product.correlate = true;
    product.accumulate = accumulate;
  }
  constexpr int64_t kMostCount = int64_t{1} << 30;
  if (product.filters() > kMostCount || product.items() > kMostCount) {
    fail(Fault::kUnsupported,
         "{}: there are {} filters that each serve {} rows, and the limit on both is {}. Split the batch or "
         "the channels.",
         op, product.filters(), product.items(), kMostCount);
  }
  multiply(program, product);
}

void with_contiguous_signals(Program& program, std::string_view op, const ConvOperands& operands,
                             const std::function<void(const ConvOperands&)>& plan) {
  const Tensor& x = operands.x;
  Check(op, "y", operands.y).like(x).writable();
  Check(op, "grad_y", operands.grad_y).like(x);
  Check(op, "grad_x", operands.grad_x).like(x).writable();
  Check(op, "grad_weight", operands.grad_weight).like(operands.weight).writable();
  if (x.numel() == 0) {
    if (operands.grad_weight) fill_zero(program, operands.grad_weight);
    return;
  }

  const auto read = [&](const Tensor& signal) {
    return !signal || signal.has_contiguous_rows() ? signal : dense(program, signal);
  };
  ConvOperands staged = operands;
  if (operands.y || operands.grad_weight) staged.x = read(x);
  staged.grad_y = read(operands.grad_y);
  staged.y = contiguous_stand_in(program, operands.y);
  staged.grad_x = contiguous_stand_in(program, operands.grad_x);
  plan(staged);
  if (staged.y.buffer != operands.y.buffer) copy(program, staged.y, operands.y);
  if (staged.grad_x.buffer != operands.grad_x.buffer) copy(program, staged.grad_x, operands.grad_x);
}

}  // namespace ng::ops

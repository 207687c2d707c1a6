#include "ops/fft_conv/windows.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

int ceil_log2(int64_t value) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1))); }

// Joining pays for its second kernel from this size on, and costs this much more than its transforms.
constexpr int kLeastJoinedLog = 12;
constexpr double kJoinedCost = 1.1;

// The time of a transform: its levels, and its share of loads and stores. At 2^14 points spectra no longer
// fit on the chip, and past `most_log` windows cross memory several times.
double transform_cost(int log_size, int most_log) {
  const auto points = static_cast<double>(int64_t{1} << log_size);
  if (log_size > most_log) return points * (log_size + 30);
  return points * (log_size + (log_size == 14 ? 10 : 6));
}

// Plans the folded product of a joined one, and hands its results over.
void add_remainders(Program& program, Product& product) {
  const Tensor& input = product.input.tensor;
  const auto remainder = [&](const Windowed& result, int64_t items) {
    const Dims shape{input.size(0), input.size(1), items, 1, int64_t{1} << product.windows.log_size, 1};
    return Windowed{result ? program.temporary(accumulator_of(input.dtype), shape) : Tensor{}};
  };
  Product folded = product;
  folded.windows.form = WindowForm::kFolded;
  --folded.windows.log_size;
  folded.input.own_rows = !product.correlate;  // All of x is folded, and of grad_y only what fits is read.
  folded.output = product.output_remainder = remainder(product.output, product.items());
  folded.grad_filter = product.gradient_remainder = remainder(product.grad_filter, 1);
  folded.accumulate = false;
  multiply(program, folded);
}

Tensor contiguous_stand_in(Program& program, const Tensor& signal) {
  return !signal || signal.has_contiguous_rows() ? signal : program.temporary(signal.dtype, signal.shape);
}

}  // namespace

Tiling choose_tiling(const ConvAxis& rows, const ConvAxis& cols, int64_t signals, int most_log) {
  const int log_pitch = ceil_log2(cols.period());
  const bool is_causal = log_pitch == 0 && rows.shift == 0;
  const WindowForm whole = log_pitch == 0 ? WindowForm::kWhole : WindowForm::kStrided;
  Tiling best{.cost = std::numeric_limits<double>::infinity()};
  const auto consider = [&](WindowForm form, int log_size, int64_t hop, double transforms) {
    const int64_t chunks = ceil_div(rows.length, hop);
    const double cost = transforms * (2 * static_cast<double>(signals * chunks) + 1);
    if (cost < best.cost) best = {rows, cols, {log_size, log_pitch, hop, chunks, form}, chunks > 1, cost};
  };
  for (int log_size = kLeastFftLog;; ++log_size) {
    // A thread's points must be whole rows apart.
    if (log_size - fft_radix_log(log_size, sizeof(float)) < log_pitch) continue;
    const int64_t height = int64_t{2} << (log_size - log_pitch);
    const double cost = transform_cost(log_size, most_log);
    if (height >= rows.period()) {
      consider(is_causal && 2 * rows.length <= height ? WindowForm::kLowerHalf : whole, log_size, rows.length,
               cost);
      return best;
    }
    if (height >= rows.taps) consider(whole, log_size, height - rows.taps + 1, cost);
    if (is_causal && 4 * rows.length <= 3 * height && log_size >= kLeastJoinedLog && log_size <= most_log) {
      consider(WindowForm::kJoined, log_size, rows.length,
               kJoinedCost * (cost + transform_cost(log_size - 1, most_log)));
    }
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

  // An image of one column is tiled as a sequence is, but its rows need not be neighbours.
  for (const Tensor& signal : {product.input.tensor, product.output.tensor, product.partner.tensor}) {
    if (signal && signal.size(4) > 1 && signal.stride(4) != 1) product.windows.form = WindowForm::kStrided;
  }
  if (product.windows.form == WindowForm::kJoined) add_remainders(program, product);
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

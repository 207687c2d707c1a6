// The one operation that every FFT convolution comes down to.
//
// A window is 2N real numbers, the coefficients of a polynomial modulo z^2N + 1. Taking its upper half as the
// imaginary part of its lower half gives N complex coefficients modulo z^N - i, and the N roots of that turn
// a product of windows into N products of numbers. So one complex transform of N points serves one real row,
// with no step to untangle it and no second row in it.
//
// A window is read as rows of 2^log_pitch columns. A sequence has one column. An image has enough of them
// that what spills from one row lands where the next is not used, which makes its convolution the same
// product. A long signal is cut into chunks of `hop` rows, each with a window of its own (overlap-save).
//
// A causal product of up to 1.5N samples has thirds p0, p1 and p2 of N each, and would need twice the window.
// It takes one and a half: modulo z^2N + 1 it is (p0 - p2, p1), and modulo z^N + 1, with the operands folded
// into half the window, it is p0 - p1 + p2. These two remainders give p0 and p1. The gradients take the
// adjoint steps.
#pragma once

#include "ops/fft_conv/product_params.h"
#include "runtime/program.h"

namespace ng::ops {

inline constexpr int kLeastFftLog = 7;

struct Windows {
  int log_size = 0;  // Of N.
  int log_pitch = 0;
  int64_t hop = 0;
  int64_t chunks = 1;
  WindowForm form = WindowForm::kWhole;
  // If present, the device knows how many outer items there are, and the operands' shapes are a bound.
  Tensor segment_count;
  // If present, the Segment that each outer item is.
  Tensor segments;
  // Whether the steps just before this product are those of other segments, and its inputs are older.
  bool overlaps = false;
};

struct Windowed {
  // [outer filters, inner filters, outer items, inner items, rows, cols]. A filter has one item.
  Tensor tensor;
  // Where a chunk's first element lies in its window.
  int64_t row_lead = 0;
  int64_t col_lead = 0;
  // Leaves out the rows of other chunks that the window covers.
  bool own_rows = false;

  explicit operator bool() const { return static_cast<bool>(tensor); }
};

// output = input * filter, or their correlation, for each item of each filter; and
// grad_filter = the sum over a filter's items of the correlation of input with partner.
// Either result may be absent. Both together need `correlate`. The output may be the input's memory, and
// below the largest size of one kernel the gradient may be the filter's.
struct Product {
  Windows windows;
  Windowed filter;
  Windowed input;
  Windowed output;
  Windowed partner;
  Windowed grad_filter;
  // For a joined product, the results of the folded one. Each has one axis of items.
  Windowed output_remainder;
  Windowed gradient_remainder;
  bool correlate = false;
  bool accumulate = false;  // Adds to grad_filter.
  bool prefetch = true;

  int64_t filters() const { return input.tensor.size(0) * input.tensor.size(1); }
  // Of each filter.
  int64_t items() const { return input.tensor.size(2) * input.tensor.size(3) * windows.chunks; }
};

// The log of the most points that one kernel transforms. Only up to there can a product be folded or joined.
int most_kernel_log(const Target& target, DType dtype);

// There are fewer than 2^31 filters and items, and one or more of each.
void multiply(Program& program, const Product& product);

}  // namespace ng::ops

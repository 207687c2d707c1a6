// What both back ends know of a product of windows. product.h gives the mathematics.
#pragma once

#include "core/divisor.h"
#include "core/formats.h"

namespace ng {

// How operands lie in their windows, which decides how a kernel addresses them.
enum class WindowForm : uint8_t {
  kLowerHalf,  // Contiguous samples, and every operand ends before the middle of its window.
  kWhole,      // Contiguous samples.
  kStrided,    // Images, and anything else.
  kFolded,     // Contiguous, and what lies past the window wraps around. The output is a remainder.
  kJoined,     // Contiguous, and the results are joined with the remainders of a folded product.
};

// A thread holds 2^radix_log points of a transform of 2^log_size.
NG_PORTABLE constexpr int fft_radix_log(int log_size, int real_bytes) {
  return log_size >= 10 && real_bytes == 4 ? 5 : 4;
}

// The rows of a packed sequence that start at `first`.
struct Segment {
  int64_t begin;
  int64_t length;
  int64_t first;
};

struct WindowOperand {
  void* data;  // Null if it is absent.
  int64_t filter_strides[2];
  int64_t item_strides[2];
  int64_t row_stride;
  int64_t col_stride;
  int64_t rows;
  int64_t cols;
  int64_t row_lead;
  int64_t col_lead;
  bool own_rows;
  DType dtype;
};

// Row r of a window holds data if begin <= r < end. Its column `col_lead` is then the element at
// offset + r * row_stride.
template <class Index>
struct SignalWindow {
  int64_t offset;
  Index begin;
  Index end;
};

struct ProductParams {
  WindowForm form;
  int log_size;
  int log_pitch;
  int filters;
  int outer_items;
  Divisor inner_filters;
  Divisor inner_items;
  Divisor chunks;
  Divisor splits;  // A task is one filter, and every splits-th of its items.
  int64_t hop;
  const Segment* segments;
  const int* segment_count;
  bool correlate;
  bool accumulate;
  bool prefetch;
  WindowOperand filter;
  WindowOperand input;
  WindowOperand output;
  WindowOperand partner;
  WindowOperand grad_filter;  // Its outer items are the splits.
  WindowOperand output_remainder;
  WindowOperand gradient_remainder;

  NG_PORTABLE int tasks() const { return filters * splits.value; }
  NG_PORTABLE int items() const {
    return (segment_count == nullptr ? outer_items : *segment_count) * inner_items.value * chunks.value;
  }

  // For filters, their gradients and remainders.
  template <class Index>
  NG_PORTABLE SignalWindow<Index> plain_window(const WindowOperand& operand, int index, int item = 0) const {
    return {filter_offset(operand, index) + item * operand.item_strides[0], 0,
            static_cast<Index>(operand.rows)};
  }

  // For the other operands.
  template <class Index>
  NG_PORTABLE SignalWindow<Index> signal_window(const WindowOperand& operand, int index, int item) const {
    const int signal = chunks.quotient(item);
    const int outer = inner_items.quotient(signal);
    const Segment segment =
        segments == nullptr ? Segment{0, operand.rows, chunks.remainder(item) * hop} : segments[outer];
    const int64_t origin = segment.first - operand.row_lead;
    const int64_t before_start = origin < 0 ? -origin : 0;
    const int64_t begin = operand.own_rows ? operand.row_lead : before_start;
    const int64_t limit = operand.own_rows ? operand.row_lead + hop : int64_t{2} << (log_size - log_pitch);
    const int64_t left = segment.length - origin;
    return {filter_offset(operand, index) + outer * operand.item_strides[0] +
                inner_items.remainder(signal) * operand.item_strides[1] +
                (segment.begin + origin) * operand.row_stride,
            static_cast<Index>(begin), static_cast<Index>(left < limit ? left : limit)};
  }

 private:
  NG_PORTABLE int64_t filter_offset(const WindowOperand& operand, int index) const {
    return inner_filters.quotient(index) * operand.filter_strides[0] +
           inner_filters.remainder(index) * operand.filter_strides[1];
  }
};

// Point by point, the steps that make a whole product of the two remainders: see product.h.
template <class R>
NG_PORTABLE void join_convolution(R& lower, R upper, R remainder) {
  lower = (lower + upper + remainder) / 2;
}
template <class R>
NG_PORTABLE void spread_gradient(R& lower, R& upper) {
  lower /= 2;
  upper += lower;
}
template <class R>
NG_PORTABLE void join_correlation(R& lower, R& upper, R remainder) {
  lower += remainder / 2;
  upper -= remainder / 2;
}

inline constexpr int kSplitSumThreads = 256;

// Adds up the splits' shares of a filter's gradient, [splits, filters, rows, cols], into `grad_filter`.
template <class T>
NG_PORTABLE void sum_splits_at(const ProductParams& p, const Real<T>* shares, int64_t element) {
  const WindowOperand& sum = p.grad_filter;
  const int64_t taps = sum.rows * sum.cols;
  const int64_t tap = element % taps;
  T& destination =
      static_cast<T*>(sum.data)[p.plain_window<int64_t>(sum, static_cast<int>(element / taps)).offset +
                                tap / sum.cols * sum.row_stride + tap % sum.cols * sum.col_stride];
  Real<T> total = p.accumulate ? to_real(destination) : 0;
  for (int split = 0; split < p.splits.value; ++split) total += shares[split * taps * p.filters + element];
  destination = from_real<T>(total);
}

// A contiguous temporary that a step takes beside its ProductParams.
struct ScratchParams {
  void* data;
};

inline constexpr int kColumnThreadsLog = 8;

NG_PORTABLE constexpr int column_radix_log(int log_size, int real_bytes) {
  return log_size >= 5 && real_bytes == 4 ? 5 : 4;
}

// A pass over the columns of long windows, which are seen as matrices.
struct ColumnParams {
  WindowOperand operand;
  bool is_filter;
  Divisor items;  // That each filter has room for in `rows`.
  void* rows;     // [filters, items, the matrix's rows, real and imaginary, its columns].
};

}  // namespace ng

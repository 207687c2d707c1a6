#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "ops/fft_conv/product_backends.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

// A window, which is also N real parts and then N imaginary ones.
template <class R>
using Points = std::vector<R>;

// One level for `count` pairs: (a, b), which lie `half` apart, become the neighbours (a + w b, a - w b).
template <class R>
NG_VECTORISED void split_pairs(const R* __restrict from, R* __restrict to, const R* __restrict w,
                               int64_t count, int64_t half) {
  const int64_t im = 2 * half;
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    const R product_re = w[j] * from[half + j] - w[count + j] * from[im + half + j];
    const R product_im = w[j] * from[im + half + j] + w[count + j] * from[half + j];
    to[2 * j] = from[j] + product_re;
    to[2 * j + 1] = from[j] - product_re;
    to[im + 2 * j] = from[im + j] + product_im;
    to[im + 2 * j + 1] = from[im + j] - product_im;
  }
}

// Its inverse.
template <class R>
NG_VECTORISED void join_pairs(const R* __restrict from, R* __restrict to, const R* __restrict w,
                              int64_t count, int64_t half) {
  const int64_t im = 2 * half;
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    const R difference_re = (from[2 * j] - from[2 * j + 1]) / 2;
    const R difference_im = (from[im + 2 * j] - from[im + 2 * j + 1]) / 2;
    to[j] = (from[2 * j] + from[2 * j + 1]) / 2;
    to[im + j] = (from[im + 2 * j] + from[im + 2 * j + 1]) / 2;
    to[half + j] = w[j] * difference_re + w[count + j] * difference_im;
    to[im + half + j] = w[j] * difference_im - w[count + j] * difference_re;
  }
}

// A level splits each remainder modulo z^2m - w^2 into those modulo z^m - w and z^m + w. The remainders are
// interleaved, so that every level is the same long loop, whose roots w repeat.
template <class R>
class Transform {
 public:
  explicit Transform(int log_size) : half_(int64_t{1} << (log_size - 1)) {
    constexpr size_t kLeastRun = size_t{1} << (kLeastFftLog - 1);
    std::vector<double> angles{std::numbers::pi / 4};
    for (int level = 0; level < log_size; ++level) {
      const size_t count = std::max(angles.size(), kLeastRun);
      Points<R>& roots = roots_.emplace_back(2 * count);
      for (size_t j = 0; j < count; ++j) {
        roots[j] = static_cast<R>(std::cos(angles[j % angles.size()]));
        roots[count + j] = static_cast<R>(std::sin(angles[j % angles.size()]));
      }
      std::vector<double> halved;
      for (const double angle : angles)
        halved.insert(halved.end(), {angle / 2, (angle + std::numbers::pi) / 2});
      angles = std::move(halved);
    }
  }

  void forward(Points<R>& points, Points<R>& spare) const {
    for (const Points<R>& roots : roots_) {
      const int64_t count = std::ssize(roots) / 2;
      for (int64_t j = 0; j < half_; j += count)
        split_pairs(&points[j], &spare[2 * j], roots.data(), count, half_);
      points.swap(spare);
    }
  }

  void inverse(Points<R>& points, Points<R>& spare) const {
    for (size_t level = roots_.size(); level-- > 0;) {
      const int64_t count = std::ssize(roots_[level]) / 2;
      for (int64_t j = 0; j < half_; j += count)
        join_pairs(&points[2 * j], &spare[j], roots_[level].data(), count, half_);
      points.swap(spare);
    }
  }

 private:
  int64_t half_;
  std::vector<Points<R>> roots_;
};

// sum += a * b, or a * conj(b).
template <class R>
NG_VECTORISED void add_product(const Points<R>& a, const Points<R>& b, bool conjugate, Points<R>& sum) {
  const size_t im = a.size() / 2;
  const R sign = conjugate ? -1 : 1;
#pragma omp simd
  for (size_t k = 0; k < im; ++k) {
    sum[k] += a[k] * b[k] - a[im + k] * (sign * b[im + k]);
    sum[im + k] += a[im + k] * b[k] + a[k] * (sign * b[im + k]);
  }
}

// Calls visit(element, position) for each element of an operand that lies in a window.
template <class R, class Visit>
void visit_window(const ProductParams& p, const WindowOperand& operand, const Window<int64_t>& window,
                  Visit visit) {
  dispatch_real(operand.dtype, [&]<class T>(T) {
    if constexpr (kSame<Real<T>, R>) {
      T* data = static_cast<T*>(operand.data);
      for (int64_t row = window.begin; row < window.end; ++row) {
        for (int64_t col = 0; col < operand.cols; ++col) {
          visit(data[window.offset + row * operand.row_stride + col * operand.col_stride],
                (row << p.log_pitch) + operand.col_lead + col);
        }
      }
    }
  });
}

template <class R>
void run_task(const ProductParams& p, const Transform<R>& transform, int task) {
  const size_t size = size_t{2} << p.log_size;
  Points<R> spare(size);
  const auto spectrum_of = [&](const WindowOperand& operand, const Window<int64_t>& window) {
    Points<R> points(size);
    visit_window<R>(p, operand, window,
                    [&](auto element, int64_t position) { points[position] = to_real(element); });
    transform.forward(points, spare);
    return points;
  };
  const auto write = [&](Points<R>& points, const WindowOperand& operand, const Window<int64_t>& window,
                         bool add) {
    transform.inverse(points, spare);
    visit_window<R>(p, operand, window, [&]<class T>(T& element, int64_t position) {
      element = from_real<T>(add ? to_real(element) + points[position] : points[position]);
    });
  };

  const int index = p.splits.quotient(task);
  const int split = p.splits.remainder(task);
  const bool has_output = p.output.data != nullptr;
  const bool has_gradient = p.grad_filter.data != nullptr;
  const Points<R> filter =
      has_output ? spectrum_of(p.filter, p.filter_window<int64_t>(p.filter, index)) : Points<R>{};
  Points<R> gradient(has_gradient ? size : 0);
  for (int item = split; item < p.items(); item += p.splits.value) {
    const auto window_of = [&](const WindowOperand& operand) {
      return p.signal_window<int64_t>(operand, index, item);
    };
    const Points<R> input = spectrum_of(p.input, window_of(p.input));
    if (has_gradient) add_product(input, spectrum_of(p.partner, window_of(p.partner)), true, gradient);
    if (has_output) {
      Points<R> output(size);
      add_product(input, filter, p.correlate, output);
      write(output, p.output, window_of(p.output), false);
    }
  }
  if (has_gradient)
    write(gradient, p.grad_filter, p.filter_window<int64_t>(p.grad_filter, index, split), p.accumulate);
}

template <class R>
void run_tasks(const ProductParams& p) {
  const Transform<R> transform(p.log_size);
  cpu::parallel_for(p.tasks(), [&](int64_t task) { run_task(p, transform, static_cast<int>(task)); });
}

}  // namespace

void multiply_cpu(const ProductParams& p) {
  if (p.items() == 0) return;
  p.input.dtype == DType::kFloat64 ? run_tasks<double>(p) : run_tasks<float>(p);
}

}  // namespace ng::ops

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
void visit_window(const ProductParams& p, const WindowOperand& operand, const SignalWindow<int64_t>& window,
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

// One filter, and some of its items.
template <class R>
class Task {
 public:
  Task(const ProductParams& p, const Transform<R>& transform, int task)
      : p_(p),
        transform_(transform),
        index_(p.splits.quotient(task)),
        split_(p.splits.remainder(task)),
        half_(int64_t{1} << p.log_size),
        spare_(2 * half_) {}

  void run() {
    const bool has_output = p_.output.data != nullptr;
    const bool has_gradient = p_.grad_filter.data != nullptr;
    const Points<R> filter = has_output ? spectrum(read(p_.filter, plain(p_.filter, 0))) : Points<R>{};
    Points<R> gradient(has_gradient ? 2 * half_ : 0);
    for (int item = split_; item < p_.items(); item += p_.splits.value) {
      const Points<R> input = spectrum(read_input(item));
      if (has_gradient)
        add_product(input, spectrum(read(p_.partner, signal(p_.partner, item))), true, gradient);
      if (!has_output) continue;
      Points<R> output(2 * half_);
      add_product(input, filter, p_.correlate, output);
      transform_.inverse(output, spare_);
      join(output, p_.output_remainder, item);
      write(output, p_.output,
            p_.form == WindowForm::kFolded ? plain(p_.output, item) : signal(p_.output, item), false);
    }
    if (!has_gradient) return;
    transform_.inverse(gradient, spare_);
    if (split_ == 0) join(gradient, p_.gradient_remainder, 0);
    write(gradient, p_.grad_filter, plain(p_.grad_filter, split_), p_.accumulate);
  }

 private:
  SignalWindow<int64_t> plain(const WindowOperand& operand, int item) const {
    return p_.plain_window<int64_t>(operand, index_, item);
  }
  SignalWindow<int64_t> signal(const WindowOperand& operand, int item) const {
    return p_.signal_window<int64_t>(operand, index_, item);
  }

  Points<R> read(const WindowOperand& operand, const SignalWindow<int64_t>& window) const {
    Points<R> points(2 * half_);
    visit_window<R>(p_, operand, window, [&](auto& element, int64_t position) {
      if (position < 2 * half_) {
        points[position] = to_real(element);
      } else {
        points[position - 2 * half_] -= to_real(element);
      }
    });
    return points;
  }

  Points<R> read_input(int item) const {
    Points<R> points = read(p_.input, signal(p_.input, item));
    if (p_.form == WindowForm::kJoined && p_.correlate) {
      for (int64_t i = 0; i < half_; ++i) spread_gradient(points[i], points[half_ + i]);
    }
    return points;
  }

  Points<R> spectrum(Points<R> points) {
    transform_.forward(points, spare_);
    return points;
  }

  void join(Points<R>& points, const WindowOperand& remainder, int item) const {
    if (p_.form != WindowForm::kJoined) return;
    const R* values = static_cast<const R*>(remainder.data) + plain(remainder, item).offset;
    for (int64_t i = 0; i < half_; ++i) {
      p_.correlate ? join_correlation(points[i], points[half_ + i], values[i])
                   : join_convolution(points[i], points[half_ + i], values[i]);
    }
  }

  void write(const Points<R>& points, const WindowOperand& operand, const SignalWindow<int64_t>& window,
             bool add) const {
    visit_window<R>(p_, operand, window, [&]<class T>(T& element, int64_t position) {
      element = from_real<T>(add ? to_real(element) + points[position] : points[position]);
    });
  }

  const ProductParams& p_;
  const Transform<R>& transform_;
  int index_;
  int split_;
  int64_t half_;
  Points<R> spare_;
};

template <class R>
void run_tasks(const ProductParams& p) {
  const Transform<R> transform(p.log_size);
  cpu::parallel_for(p.tasks(), [&](int64_t task) { Task<R>(p, transform, static_cast<int>(task)).run(); });
}

}  // namespace

void multiply_cpu(const ProductParams& p) {
  if (p.items() == 0) return;
  p.input.dtype == DType::kFloat64 ? run_tasks<double>(p) : run_tasks<float>(p);
}

}  // namespace ng::ops

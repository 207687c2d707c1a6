// The outer passes of a transform that is too long for one block.
//
// Algorithm: a window of N points is a matrix of N1 rows and N2 columns. Transforming the columns leaves row
//   k as the remainder modulo z^N2 - c_k, and multiplying its entries by powers of a root changes that
//   modulus to z^N2 - i. Each row is then a window like any other, which product.cu multiplies. The way back
//   mirrors this. A block takes 32 or more neighbouring columns, one to a lane.
// Traffic: the operand once, and the rows once, as complex numbers of the arithmetic type.
#include "ops/fft_conv/comb.cuh"

namespace ng {

// What a thread knows of its column. N1 is 2^kLog.
template <class T, int kLog, bool kLowerHalf>
class Column {
  using R = Real<T>;
  static constexpr int kRadixLog = column_radix_log(kLog, sizeof(R));
  static constexpr int kMemberLog = kLog - kRadixLog;
  static constexpr int kColumnLog = kColumnThreadsLog - kMemberLog;
  static constexpr int kRadix = 1 << kRadixLog;

 public:
  using Transform = Fft<R, kLog, kRadixLog, true, kColumnLog>;
  using Registers = typename Transform::Registers;

  __device__ Column(const ProductParams& p, const ColumnParams& pass)
      : p_(p),
        pass_(pass),
        log_width_(p.log_size - kLog),
        member_(threadIdx.x >> kColumnLog),
        matrix_(blockIdx.x >> (log_width_ - kColumnLog)),
        column_((int64_t{blockIdx.x - (matrix_ << (log_width_ - kColumnLog))} << kColumnLog) +
                threadIdx.x % (1 << kColumnLog)) {}

  __device__ bool is_needed() const { return pass_.items.remainder(matrix_) < p_.items(); }

  __device__ Comb<T, kRadix, kLowerHalf ? kRadix : 2 * kRadix> comb() const {
    const int index = pass_.items.quotient(matrix_);
    const SignalWindow<int64_t> window =
        pass_.is_filter ? p_.plain_window<int64_t>(pass_.operand, index)
                        : p_.signal_window<int64_t>(pass_.operand, index, pass_.items.remainder(matrix_));
    return {pass_.operand, window, (int64_t{member_} << log_width_) + column_, p_.log_size - kRadixLog,
            p_.log_pitch};
  }

  // Calls visit(i, real part, imaginary part) on the entry of each row that this thread has as point i.
  template <class Visit>
  __device__ void for_each_entry(Visit visit) const {
    const int64_t width = int64_t{1} << log_width_;
    R* entry =
        static_cast<R*>(pass_.rows) + ((int64_t{matrix_} << kLog) + member_ * kRadix) * 2 * width + column_;
#pragma unroll
    for (int i = 0; i < kRadix; ++i, entry += 2 * width) visit(i, entry[0], entry[width]);
  }

  // Multiplies the entry of row k by exp(2 pi i * column * (1 + 4 * reversed(k) - N1) / 4N), or divides it.
  // Each bit of a point's index contributes a factor, which is computed afresh so that errors do not build
  // up.
  template <bool kBack>
  __device__ void turn(Registers& v) const {
    const auto power = [&](int64_t exponent) {
      const int64_t half_turn = int64_t{2} << p_.log_size;
      const int64_t angle =
          (((kBack ? -column_ : column_) * exponent + half_turn) & (2 * half_turn - 1)) - half_turn;
      const R half_turns = static_cast<R>(angle) * float_of((127 - 1 - p_.log_size) << 23);
      Complex<R> root;
      if constexpr (kSame<R, float>) {
        sincospif(half_turns, &root.im, &root.re);
      } else {
        sincospi(half_turns, &root.im, &root.re);
      }
      return root;
    };
    Complex<R> factors[kRadixLog];
#pragma unroll
    for (int bit = 0; bit < kRadixLog; ++bit) factors[bit] = power(4 << (kLog - 1 - bit));
    turn_points<kRadixLog>(v, 0, power(1 + 4 * reverse_bits(member_, kMemberLog) - (1 << kLog)), factors);
  }

 private:
  template <int kBits>
  __device__ static void turn_points(Registers& v, int first, Complex<R> root,
                                     const Complex<R> (&factors)[kRadixLog]) {
    if constexpr (kBits == 0) {
      v[first] = v[first] * root;
    } else {
      turn_points<kBits - 1>(v, first, root, factors);
      turn_points<kBits - 1>(v, first + (1 << (kBits - 1)), root * factors[kBits - 1], factors);
    }
  }

  const ProductParams& p_;
  const ColumnParams& pass_;
  int log_width_;
  int member_;
  int matrix_;
  int64_t column_;
};

template <class T, int kLog, bool kLowerHalf>
__global__ void __launch_bounds__(1 << kColumnThreadsLog, 2)
    columns_to_rows(const __grid_constant__ ProductParams p, const __grid_constant__ ColumnParams pass) {
  using Mine = Column<T, kLog, kLowerHalf>;
  __shared__ __align__(16) char shared[Mine::Transform::kBytes << kColumnThreadsLog];
  const Mine column(p, pass);
  if (!column.is_needed()) return;
  typename Mine::Registers v;
  column.comb().load(v);
  typename Mine::Transform(shared).template forward<kLowerHalf>(v);
  column.template turn<false>(v);
  column.for_each_entry([&](int i, Real<T>& re, Real<T>& im) {
    re = v[i].re;
    im = v[i].im;
  });
}

template <class T, int kLog, bool kLowerHalf>
__global__ void __launch_bounds__(1 << kColumnThreadsLog, 2)
    rows_to_columns(const __grid_constant__ ProductParams p, const __grid_constant__ ColumnParams pass) {
  using Mine = Column<T, kLog, kLowerHalf>;
  __shared__ __align__(16) char shared[Mine::Transform::kBytes << kColumnThreadsLog];
  const Mine column(p, pass);
  if (!column.is_needed()) return;
  typename Mine::Registers v;
  column.for_each_entry([&](int i, Real<T> re, Real<T> im) { v[i] = {re, im}; });
  column.template turn<true>(v);
  typename Mine::Transform(shared).inverse(v);
  const auto comb = column.comb();
  if (kSame<T, Real<T>> && pass.is_filter && p.accumulate) comb.add_to(v);
  comb.store(v);
}

}  // namespace ng

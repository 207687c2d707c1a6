// LayerNorm and RMSNorm, forward.
//
// Algorithm: norm_rows gives each row to a team of threads, which finds the mean, and then the variance about
//   it, and writes y and its amax if they are wanted. FP8 needs tiles, for its transpose, so the Normalized
//   producer computes y again from x and the statistics.
// Traffic: x is read once for plain output, and twice for FP8.
// Limits: none on width; rows past 16,384 elements (2,048 if unaligned) are read again from L2 for each
//   sweep.
#include "ops/norm/norm_rows.cuh"
#include "ops/quantize/tile.cuh"

namespace ng {

// The affine part for one run of columns. The explicit roundings give both kernels the same bits.
template <class Gamma, bool kBeta, int V>
struct Affine {
  Floats<V> gamma;
  Floats<V> beta;

  __device__ Affine(const NormParams& p, int64_t col) : gamma(load_gamma<Gamma, V>(p, col)) {
    if constexpr (kBeta) beta = unpack(load<Gamma, V>(p.beta, 0, col));
  }

  __device__ Floats<V> operator()(Floats<V> x, float mean, float inverse_deviation) const {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float normalized = __fmul_rn(x[i] - mean, inverse_deviation);
      x[i] = kBeta ? fmaf(normalized, gamma[i], beta[i]) : __fmul_rn(normalized, gamma[i]);
    }
    return x;
  }
};

template <class T, class Gamma, bool kRms, bool kBeta, bool kWriteY, bool kAmax, class Layout>
__global__ void __launch_bounds__(Layout::kThreads) norm_rows(const __grid_constant__ NormParams p) {
  wait_for_earlier_kernels();
  constexpr int V = Layout::kWidth;
  using Reducer = TeamReducer<Layout::kThreads, Layout::kTeam>;
  __shared__ typename Reducer::Storage storage;
  Reducer reducer(storage);

  float amax = 0.0F;
  for (int64_t first = int64_t{blockIdx.x} * Layout::kTeams; first < p.rows;
       first += int64_t{gridDim.x} * Layout::kTeams) {
    // The last rows come first, as in tile_index(). A team without one sweeps no columns, but meets the
    // barriers.
    const int64_t turn = first + threadIdx.x / Layout::kTeam;
    const int64_t row = turn < p.rows ? p.rows - 1 - turn : turn;
    const int64_t cols = row < p.rows ? p.cols : 0;
    const RowPart<T, Layout> x(p.x, row, cols);
    const auto mean_of = [&](auto term) {
      float sum = 0.0F;
      Layout::sweep(cols, [&](int run, int64_t col) {
        const Floats<V> values = x(run, col);
#pragma unroll
        for (int i = 0; i < V; ++i) sum += term(values[i]);
      });
      return reducer.template reduce<Sum>({sum})[0] / static_cast<float>(p.cols);
    };
    const float mean = kRms ? 0.0F : mean_of([](float value) { return value; });
    const float inverse_deviation =
        rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + p.epsilon);
    if (row < p.rows && threadIdx.x % Layout::kTeam == 0) {
      if constexpr (!kRms) p.mean[row] = mean;
      p.inverse_deviation[row] = inverse_deviation;
    }

    if constexpr (kWriteY || kAmax) {
      Layout::sweep(cols, [&](int run, int64_t col) {
        const Floats<V> y = Affine<Gamma, kBeta, V>(p, col)(x(run, col), mean, inverse_deviation);
        if constexpr (kWriteY) store(p.y, row, col, pack<T>(y));
#pragma unroll
        for (int i = 0; i < V; ++i) amax = fmaxf(amax, fabsf(y[i]));
      });
    }
  }
  // Rounding is monotonic, so it can wait until the maximum is known.
  if constexpr (kAmax) raise_amax<Layout::kThreads>(p.amax, unpack(pack<T>(Floats<1>{amax}))[0]);
}

template <class T, class Gamma, bool kRms, bool kBeta, int V>
struct Normalized {
  using Params = NormParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  struct Loaded {
    Packed<T, V> x;
    float mean;
    float inverse_deviation;
  };

  const Params& p;
  int64_t col;
  Affine<Gamma, kBeta, V> affine{p, col};

  __device__ Loaded fetch(int64_t row) const {
    return {load<T, V>(p.x, row, col), kRms ? 0.0F : p.mean[row], p.inverse_deviation[row]};
  }

  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const {
    y[0] = affine(unpack(loaded.x), loaded.mean, loaded.inverse_deviation);
  }
};

}  // namespace ng

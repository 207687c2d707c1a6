// LayerNorm and RMSNorm, backward. With n the normalized x and g = grad_y * gamma:
//   grad_x = (g - mean(g) - n * mean(g * n)) / deviation + grad_residual,  without mean(g) for RMSNorm.
//
// Algorithm: a grid that is resident at once walks the rows, a team of threads to each. A thread keeps its
//   columns' sums for gamma and beta in registers from row to row, and writes them once, as one row of
//   partials.
// Traffic: x, grad_y and grad_residual are read once and grad_x is written once.
// Limits: none on width; rows too wide for registers are read twice, and add to their partials in L2.
#include "ops/norm/norm_rows.cuh"
#include "runtime/cuda/overlap.cuh"

namespace ng {

// One team's column sums.
template <class Layout>
class PartialSums {
  static constexpr int V = Layout::kWidth;

 public:
  __device__ PartialSums(float* partials, int64_t cols)
      : row_(partials + (int64_t{blockIdx.x} * Layout::kTeams + threadIdx.x / Layout::kTeam) * cols),
        cols_(cols) {
    if constexpr (!Layout::kResident) write();
  }

  __device__ void add(int run, int64_t col, Floats<V> terms) {
    if constexpr (Layout::kResident) {
      held_[run] += terms;
    } else {
      terms += unpack(load<float, V>(row_, col));
      store(row_, col, pack<float>(terms));
    }
  }

  __device__ void finish() const {
    if constexpr (Layout::kResident) write();
  }

 private:
  __device__ void write() const {
    Layout::sweep(cols_, [&](int run, int64_t col) { store(row_, col, pack<float>(held_[run])); });
  }

  float* row_;
  int64_t cols_;
  Floats<V> held_[Layout::kResident ? Layout::kRuns : 1] = {};
};

template <class T, class Gamma, bool kRms, bool kResidual, class Layout, int kResidentBlocks>
__global__ void __launch_bounds__(Layout::kThreads, kResidentBlocks)
    norm_backward(const __grid_constant__ NormParams p) {
  wait_for_earlier_kernels();
  constexpr int V = Layout::kWidth;
  constexpr int kMeans = kRms ? 1 : 2;
  using Reducer = TeamReducer<Layout::kThreads, Layout::kTeam, kMeans>;
  __shared__ typename Reducer::Storage storage;
  Reducer reducer(storage);
  PartialSums<Layout> gamma_sums(p.gamma_partials, p.cols);
  PartialSums<Layout> beta_sums(p.beta_partials, kRms ? 0 : p.cols);
  const float per_col = 1.0F / static_cast<float>(p.cols);

  for (int64_t first = int64_t{blockIdx.x} * Layout::kTeams; first < p.rows; first += p.partial_rows) {
    // A team without a row sweeps no columns, but still meets the barrier.
    const int64_t row = min(first + threadIdx.x / Layout::kTeam, p.rows - 1);
    const int64_t cols = first + threadIdx.x / Layout::kTeam < p.rows ? p.cols : 0;
    const RowPart<T, Layout> x(p.x, row, cols);
    const RowPart<T, Layout> grad_y(p.grad_y, row, cols);
    const RowPart<T, Layout> grad_residual(p.grad_residual, row, kResidual ? cols : 0);
    const float mean = kRms ? 0.0F : p.mean[row];
    const float inverse_deviation = p.inverse_deviation[row];

    Floats<kMeans> sums = {};
    Layout::sweep(cols, [&](int run, int64_t col) {
      const Floats<V> gamma = load_gamma<Gamma, V>(p, col);
      const Floats<V> grad = grad_y(run, col);
      Floats<V> products = x(run, col);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        products[i] = grad[i] * ((products[i] - mean) * inverse_deviation);
        sums[0] += products[i] * gamma[i];
        if constexpr (!kRms) sums[1] += grad[i] * gamma[i];
      }
      gamma_sums.add(run, col, products);
      if constexpr (!kRms) beta_sums.add(run, col, grad);
    });
    sums = reducer.template reduce<Sum>(sums);
    const float along_x = sums[0] * per_col * inverse_deviation;
    const float along_ones = kRms ? 0.0F : sums[kMeans - 1] * per_col;

    Layout::sweep(cols, [&](int run, int64_t col) {
      const Floats<V> gamma = load_gamma<Gamma, V>(p, col);
      const Floats<V> values = x(run, col);
      Floats<V> grad = grad_y(run, col);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        grad[i] = inverse_deviation * (grad[i] * gamma[i] - along_ones - (values[i] - mean) * along_x);
      }
      if constexpr (kResidual) grad += grad_residual(run, col);
      store(p.grad_x, row, col, pack<T>(grad));
    });
  }
  gamma_sums.finish();
  beta_sums.finish();
}

}  // namespace ng

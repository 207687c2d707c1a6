// How a team of threads sweeps a row. The norm kernels are written once against this, for any width.
#pragma once

#include "ops/norm/norm_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

// A thread takes runs of `width` columns. It holds `runs` of them in registers, or, if that is 0, streams as
// many as the row has, and reads them again (from L2) for each sweep.
template <int width, int runs, int team, int teams>
struct RowLayout {
  static constexpr int kWidth = width;
  static constexpr int kRuns = runs;
  static constexpr int kTeam = team;
  static constexpr int kTeams = teams;
  static constexpr int kThreads = team * teams;
  static constexpr bool kResident = runs > 0;

  __device__ static int col_of(int run) { return (run * kTeam + threadIdx.x % kTeam) * kWidth; }

  // Calls visit(run, col) for each of this thread's runs. `run` indexes registers, and is 0 when streaming.
  template <class Visit>
  __device__ static void sweep(int64_t cols, Visit visit) {
    if constexpr (kResident) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (col_of(run) < static_cast<int>(cols)) visit(run, col_of(run));
      }
    } else {
#pragma unroll 2
      for (int64_t col = col_of(0); col < cols; col += kTeam * kWidth) visit(0, col);
    }
  }
};

// A thread's part of one row of a matrix.
template <class T, class Layout>
class RowPart {
 public:
  __device__ RowPart(const MatrixRef& matrix, int64_t row, int64_t cols)
      : data_(static_cast<const T*>(matrix.data) + row * matrix.stride) {
    if constexpr (Layout::kResident && kPresent<T>) {
      Layout::sweep(cols, [&](int run, int col) { held_[run] = load<T, Layout::kWidth>(data_, col); });
    }
  }

  __device__ Floats<Layout::kWidth> operator()(int run, int64_t col) const {
    return unpack(Layout::kResident ? held_[run] : load<T, Layout::kWidth>(data_, col));
  }

 private:
  const T* data_;
  Packed<T, Layout::kWidth> held_[Layout::kResident ? Layout::kRuns : 1];
};

// A run of the factors that multiply the normalized values.
template <class Gamma, int V>
__device__ Floats<V> load_gamma(const NormParams& p, int64_t col) {
  Floats<V> gamma = unpack(load<Gamma, V>(p.gamma, 0, col));
#pragma unroll
  for (int i = 0; i < V; ++i) gamma[i] += p.gamma_offset;
  return gamma;
}

}  // namespace ng

// Cross entropy, forward and backward.
//
// Algorithm: a team of threads takes a row. Each thread keeps a running maximum and a sum of exponentials
//   about it, and the team merges these in a fixed order. A mean over the rows is a second, small launch.
//   Where ranks share the classes, another merges their summaries of each row.
// Traffic: forward reads the logits once; backward reads them once and writes their gradient. Ignored rows
//   are not read. Each row finds its own vector boundary, so an odd number of classes costs nothing.
// Limits: none on shape. A target that is neither a class nor ignored makes its row's loss and gradient NaN.
#include "ops/loss/cross_entropy_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

inline constexpr uint32_t kNotANumberBits = 0x7FFFFFFFU;

template <class T>
inline constexpr int kPerVector = 16 / sizeof(T);

template <int kTeam>
__device__ int64_t row_of_team() {
  return int64_t{blockIdx.x} * (kLossThreads / kTeam) + threadIdx.x / kTeam;
}

// How many elements lie between `data` and the next boundary of a run of V.
template <int V, class T>
__device__ int distance_to_boundary(const T* data) {
  return -(reinterpret_cast<uint64_t>(data) / sizeof(T)) % V;
}

// Calls visit(col, values) on this thread's share of a row: aligned runs of V, and single elements at the
// ends.
template <int kTeam, int V, class T, class Visit>
__device__ void sweep(const T* row, int64_t cols, Visit visit) {
  static_assert(kTeam >= V, "each end takes one step");
  constexpr int kStep = kTeam * V;
  const int member = threadIdx.x % kTeam;
  const int64_t begin = min(int64_t{distance_to_boundary<V>(row)}, cols);
  const int64_t end = cols - (cols - begin) % V;

  int64_t col = begin + member * V;
  for (; col + (kLossRunsInFlight - 1) * kStep < end; col += kLossRunsInFlight * kStep) {
    Packed<T, V> runs[kLossRunsInFlight];
#pragma unroll
    for (int i = 0; i < kLossRunsInFlight; ++i) runs[i] = load<T, V>(row, col + i * kStep);
#pragma unroll
    for (int i = 0; i < kLossRunsInFlight; ++i) visit(col + i * kStep, unpack(runs[i]));
  }
#pragma unroll 1
  for (; col < end; col += kStep) visit(col, unpack(load<T, V>(row, col)));
  if (member < begin) visit(member, unpack(load<T, 1>(row, member)));
  if (end + member < cols) visit(end + member, unpack(load<T, 1>(row, end + member)));
}

__device__ inline void raise_max(RowSummary& summary, float max) {
  summary.sum_exp *= fast_exp(summary.max - max);
  summary.max = max;
}

template <int N>
__device__ void absorb(RowSummary& summary, const Floats<N>& x, float inverse_classes) {
  float max = summary.max;
#pragma unroll
  for (int i = 0; i < N; ++i) max = fmaxf(max, x[i]);
  raise_max(summary, max);
  float sum_exp = 0.0F;
  float mean = 0.0F;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sum_exp += fast_exp(x[i] - max);
    mean = fmaf(x[i], inverse_classes, mean);
  }
  summary.sum_exp += sum_exp;
  summary.mean += mean;
}

// Every thread of the block must call.
template <class Op, int kTeam>
__device__ float team_reduce(float value, TeamReducer<kLossThreads>& block) {
  static_assert(kTeam <= kWarpSize || kTeam == kLossThreads);
  if constexpr (kTeam <= kWarpSize) {
    return warp_reduce<Op, kTeam>(value);
  } else {
    return block.reduce<Op>({value})[0];
  }
}

__device__ inline void finish_row(const CrossEntropyParams& p, int64_t row, int64_t target,
                                  const RowSummary& summary) {
  const float loss =
      p.is_class(target) ? p.margin(summary) + logf(summary.sum_exp) : float_of(kNotANumberBits);
  p.summaries[row] = summary;
  p.loss(row) = target == p.ignore_index ? 0.0F : loss;
}

template <class T, int kTeam>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_rows(const __grid_constant__ CrossEntropyParams p) {
  __shared__ TeamReducer<kLossThreads>::Storage storage;
  TeamReducer<kLossThreads> block(storage);

  // A team with nothing to read still takes part in the reductions.
  const int64_t row = row_of_team<kTeam>();
  const int64_t target = row < p.rows ? p.target(row) : p.ignore_index;
  const bool ignored = target == p.ignore_index;
  RowSummary summary;
  if (!ignored) {
    const T* logits = static_cast<const T*>(p.logits.data) + row * p.logits.stride;
    summary.at_target = p.column(target) >= 0 ? load_one<T>(logits, p.column(target)) : 0.0F;
    sweep<kTeam, kPerVector<T>>(logits, p.classes,
                                [&](int64_t, const auto& x) { absorb(summary, x, p.inverse_classes); });
  }
  raise_max(summary, team_reduce<Max, kTeam>(summary.max, block));
  summary.sum_exp = team_reduce<Sum, kTeam>(summary.sum_exp, block);
  summary.mean = team_reduce<Sum, kTeam>(summary.mean, block);

  if (row < p.rows && threadIdx.x % kTeam == 0) finish_row(p, row, target, summary);
}

// A thread to a row.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    cross_entropy_merge(const __grid_constant__ CrossEntropyParams p) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row < p.rows) finish_row(p, row, p.target(row), p.merged(row));
}

// One block. The losses were just written, and are still in L2.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) cross_entropy_mean(const __grid_constant__ CrossEntropyParams p) {
  using Reducer = TeamReducer<kThreads, kThreads, 2>;
  __shared__ typename Reducer::Storage storage;

  double total = 0;
  int counted = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads) {
    total += p.loss(row);
    counted += p.target(row) != p.ignore_index;
  }
  const Floats<2> sums =
      Reducer(storage).template reduce<Sum>({static_cast<float>(total), static_cast<float>(counted)});
  if (threadIdx.x != 0) return;
  *p.counted = sums[1];
  *p.mean_loss = sums[0] / fmaxf(sums[1], 1.0F);
}

template <class T, int kTeam>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_backward(const __grid_constant__ CrossEntropyParams p) {
  constexpr int V = kPerVector<T>;
  const int64_t row = row_of_team<kTeam>();
  if (row >= p.rows) return;
  const T* logits = static_cast<const T*>(p.logits.data) + row * p.logits.stride;
  T* grad = static_cast<T*>(p.grad_logits.data) + row * p.grad_logits.stride;
  const int64_t target = p.target(row);
  const RowGradient gradient(p, row);

  if (target == p.ignore_index || !p.is_class(target)) {
    const float value = target == p.ignore_index ? 0.0F : float_of(kNotANumberBits);
    // The compiler drops the loads, whose values are not used.
    return sweep<kTeam, V>(grad, p.classes, [&]<int N>(int64_t col, Floats<N> x) {
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = value;
      store(grad, col, pack<T>(x));
    });
  }

  const int64_t column = target - p.first_class;
  const auto differentiate = [&]<int N>(int64_t col, Floats<N> x) {
    const int position = static_cast<uint64_t>(column - col) < N ? static_cast<int>(column - col) : -1;
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = gradient(x[i], i == position);
    store(grad, col, pack<T>(x));
  };
  if (distance_to_boundary<V>(logits) == distance_to_boundary<V>(grad)) {
    sweep<kTeam, V>(logits, p.classes, differentiate);
  } else {
    sweep<kTeam, 1>(logits, p.classes, differentiate);
  }
}

}  // namespace ng

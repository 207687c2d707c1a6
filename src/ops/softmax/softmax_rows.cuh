// How a team of threads shares a row of scores, of any length and at any alignment.
#pragma once

#include "ops/softmax/softmax_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

template <bool kResident>
struct ColumnIndex {
  using Type = int;
};
template <>
struct ColumnIndex<false> {
  using Type = int64_t;
};

// A team takes a row chunk by chunk, and each thread `runs` aligned runs of `width` columns of a chunk. A
// `resident` row is one chunk. A `ragged` one has single columns before its first run and after its last,
// which go with the first chunk.
template <int width, int runs, int team, int threads, bool resident, bool ragged>
struct SoftmaxLayout {
  static constexpr int kWidth = width;
  static constexpr int kRuns = runs;
  static constexpr int kTeam = team;
  static constexpr int kThreads = threads;
  static constexpr bool kResident = resident;
  static constexpr bool kRagged = ragged;
  static constexpr int kChunk = width * runs * team;
  static constexpr int kValues = width * runs + (ragged ? 2 : 0);
  static_assert(team >= width, "each end takes one step");

  using Values = Floats<kValues>;
  using Index = ColumnIndex<resident>::Type;
};

// A thread's part of a chunk, as it lies in memory. What was not loaded is zero.
template <class T, class Layout>
struct Held {
  Packed<T, Layout::kWidth> runs[Layout::kRuns] = {};
  Packed<T, 1> ends[2] = {};

  __device__ float operator[](int i) const {
    constexpr int V = Layout::kWidth;
    return i < Layout::kRuns * V ? unpack(runs[i / V])[i % V] : unpack(ends[i - Layout::kRuns * V])[0];
  }

  // Makes the values NaN if told to. Since the compiler cannot know before that, it unpacks them again after
  // it, and does not keep them in twice the registers.
  __device__ void forget_values(bool spoil) {
    if constexpr (Layout::kWidth > 1 && sizeof(T) < 4) {
#pragma unroll
      for (auto& run : runs) {
#pragma unroll
        for (uint32_t& word : run.words) word |= -uint32_t{spoil};
      }
    }
  }
};

// One thread's view of its team's row. A team past the last row has no columns, but still meets the barriers.
template <class T, class Layout>
class TeamRow : public SoftmaxRow {
  static constexpr int V = Layout::kWidth;
  using Index = Layout::Index;

 public:
  // Every matrix is aligned as `pattern` is.
  __device__ TeamRow(const SoftmaxParams& p, const MatrixRef& pattern)
      : SoftmaxRow(p, min(wanted_row(), p.rows - 1)), row_(min(wanted_row(), p.rows - 1)) {
    const bool exists = wanted_row() < p.rows;
    is_leader_ = exists && member() == 0;
    cols_ = end_ = exists ? p.cols : 0;
    visible_ = exists ? visible() : 0;
    if constexpr (Layout::kRagged) {
      begin_ = min(static_cast<Index>(-(reinterpret_cast<uint64_t>(start(pattern)) / sizeof(T)) % V), cols_);
      end_ -= (cols_ - begin_) % V;
    }
  }

  __device__ bool is_leader() const { return is_leader_; }

  template <class Visit>
  __device__ void for_each_visible_chunk(Visit visit) const {
    Index chunk = 0;
    do {
      visit(chunk);
    } while (!Layout::kResident && (chunk += Layout::kChunk) < visible_);
  }

  // From the last, since what was read last is the likeliest to be in L2 still.
  template <class Visit>
  __device__ void for_each_chunk(Visit visit) const {
    const Index last = Layout::kResident ? 0 : max(end_ - begin_ - 1, Index{0}) / Layout::kChunk;
    for (Index chunk = last * Layout::kChunk; chunk >= 0; chunk -= Layout::kChunk) visit(chunk);
  }

  // Calls visit<N>(piece, first, col, shown) on each run and each end of `held`. `first` counts the thread's
  // values, and `shown` is how many columns from `col` on are visible: negative if the piece is not in the
  // row.
  template <class Element, class Visit>
  __device__ void for_each_piece(Index chunk, Held<Element, Layout>& held, Visit visit) const {
    const auto shown = [&](Index col, bool exists) {
      return exists ? static_cast<int>(max(min(visible_ - col, Index{V}), Index{0})) : -1;
    };
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const Index col = begin_ + chunk + (run * Layout::kTeam + member()) * V;
      visit(held.runs[run], run * V, col, shown(col, col < end_));
    }
    if constexpr (Layout::kRagged) {
      const Index head = member();
      const Index tail = end_ + member();
      visit(held.ends[0], Layout::kRuns * V, head, shown(head, chunk == 0 && head < begin_));
      visit(held.ends[1], Layout::kRuns * V + 1, tail, shown(tail, chunk == 0 && tail < cols_));
    }
  }

  // Pieces that causality hides are not read.
  __device__ Held<T, Layout> load(const MatrixRef& matrix, Index chunk) const {
    Held<T, Layout> held;
    for_each_piece(chunk, held, [&]<int N>(Packed<T, N>& piece, int, Index col, int shown) {
      if (shown > 0) piece = ng::load<T, N>(start(matrix), col);
    });
    return held;
  }

  // Writes value(i) for each of the thread's values.
  template <class Value>
  __device__ void store(const MatrixRef& matrix, Index chunk, Value value) const {
    Held<T, Layout> held;
    for_each_piece(chunk, held, [&]<int N>(Packed<T, N>&, int first, Index col, int shown) {
      Floats<N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = value(first + i);
      if (shown >= 0) store_global(start(matrix), col, pack<T>(values));
    });
  }

 private:
  __device__ static int member() { return threadIdx.x % Layout::kTeam; }
  __device__ static int64_t wanted_row() {
    return int64_t{blockIdx.x} * (Layout::kThreads / Layout::kTeam) + threadIdx.x / Layout::kTeam;
  }
  __device__ T* start(const MatrixRef& matrix) const {
    return static_cast<T*>(matrix.data) + row_ * matrix.stride;
  }

  int64_t row_;
  Index begin_ = 0;  // Of the runs.
  Index end_;
  Index cols_;
  Index visible_;
  bool is_leader_;
};

// Reduces over each team. Every thread of the block must call, and at most once with each Op.
template <class Op, class Layout>
__device__ float team_reduce(float value) {
  if constexpr (Layout::kTeam <= kWarpSize) {
    return warp_reduce<Op, Layout::kTeam>(value);
  } else {
    __shared__ float partials[Layout::kThreads / kWarpSize];
    constexpr int kWarps = Layout::kTeam / kWarpSize;
    value = warp_reduce<Op>(value);
    if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return warp_reduce<Op, kWarps>(partials[threadIdx.x / Layout::kTeam * kWarps + threadIdx.x % kWarps]);
  }
}

}  // namespace ng

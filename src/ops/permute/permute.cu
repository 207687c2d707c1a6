// Moves tokens to their experts' rows, and back.
//
// Algorithm: a warp keeps one piece of a token, 2 KiB if rows are aligned, in registers. Its lanes look the
//   token's routes up side by side, and it then writes the piece to each of their rows, or sums it from them.
//   Rows that no token reached are cleared, so no map can leave an output unwritten.
// Traffic: each token and each row crosses memory once, in both directions and in their gradients.
// Limits: under 2^31 tokens and rows, with any number of elements. No atomics, so results repeat bit for bit.
#include "ops/permute/permute_params.h"
#include "runtime/cuda/reduce.cuh"

namespace ng {

// One lane's view of its warp's piece.
template <class T, int N>
class Piece {
 public:
  struct Runs {
    Packed<T, N> of[kPieceRuns] = {};
  };

  __device__ explicit Piece(const PermuteParams& p) : p_(p) {
    const int warp = blockIdx.x * (kPermuteThreads / kWarpSize) + threadIdx.x / kWarpSize;
    token = p.pieces.quotient(warp);
    index = warp - token * p.pieces.value;
    first_ = int64_t{index} * (kPieceRuns * kStep) + lane() * N;
    left_ = static_cast<int>(min(p.width - first_, int64_t{kPieceRuns * kStep}));
  }

  __device__ bool exists() const { return token < p_.map.tokens; }

  __device__ Runs load(const MatrixRef& matrix, int row) const {
    Runs runs;
#pragma unroll
    for (int i = 0; i < kPieceRuns; ++i) {
      if (i * kStep < left_) runs.of[i] = ng::load<T, N>(matrix, row, first_ + i * kStep);
    }
    return runs;
  }

  // Writes run(i) for each of the lane's runs.
  template <class Run>
  __device__ void store(const MatrixRef& matrix, int row, Run run) const {
#pragma unroll
    for (int i = 0; i < kPieceRuns; ++i) {
      if (i * kStep < left_) ng::store<T, N>(matrix, row, first_ + i * kStep, run(i));
    }
  }

  // Calls visit(route, lanes) with one route in each lane. `lanes` are those whose route is valid.
  template <class Visit>
  __device__ void share_routes(Visit visit) const {
    const int slots = min(p_.map.slots(token), p_.map.columns);
    int slot = lane();
    do {
      // This load does not wait for the count.
      const Route route = slot < p_.map.columns ? p_.map.at(token, slot) : Route{-1, -1};
      visit(route, __ballot_sync(kWholeWarp, slot < slots && p_.map.holds(route)));
    } while ((slot += kWarpSize) - lane() < slots);
  }

  // Calls use(row, weight, runs) for each route in order, with the row's piece of `matrix` if that is there.
  template <class Use>
  __device__ void read_routes(const MatrixRef& matrix, Use use) const {
    share_routes([&](Route route, uint32_t lanes) {
      const bool is_weighted = p_.probs.data != nullptr && is_among(lanes);
      const float weight = is_weighted ? load_any<float>(p_.probs, token, route.column) : 1.0F;
      while (lanes != 0) {
        int holders[kRowsInFlight];
        int rows[kRowsInFlight];
        Runs runs[kRowsInFlight];
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i, lanes &= lanes - 1) {
          holders[i] = __ffs(lanes) - 1;
          rows[i] = __shfl_sync(kWholeWarp, route.row, holders[i]);
          if (lanes != 0 && matrix.data != nullptr) runs[i] = load(matrix, rows[i]);
        }
#pragma unroll
        for (int i = 0; i < kRowsInFlight; ++i) {
          if (holders[i] >= 0) use(rows[i], __shfl_sync(kWholeWarp, weight, holders[i]), runs[i]);
        }
      }
    });
  }

  __device__ static bool is_among(uint32_t lanes) { return (lanes >> lane() & 1) != 0; }

  int token;
  int index;

 private:
  static constexpr int kStep = kWarpSize * N;
  static constexpr int kRowsInFlight = 2;

  const PermuteParams& p_;
  int64_t first_;
  int left_;
};

// rows[row] = tokens[token], and row_probs[row] = probs[token, column].
template <class T, int N>
__global__ void __launch_bounds__(kPermuteThreads) scatter_rows(const __grid_constant__ PermuteParams p) {
  const Piece<T, N> piece(p);
  if (!piece.exists()) return;
  const auto runs = piece.load(p.tokens, piece.token);
  const int64_t first_spare = p.routes == nullptr ? p.map.rows : *p.routes;
  piece.share_routes([&](Route route, uint32_t lanes) {
    for (uint32_t left = lanes; left != 0; left &= left - 1) {
      piece.store(p.rows, __shfl_sync(kWholeWarp, route.row, __ffs(left) - 1),
                  [&](int i) { return runs.of[i]; });
    }
    if (piece.index != 0 || !piece.is_among(lanes)) return;
    if (p.reached != nullptr) p.reached[route.row] = 1;
    if (p.probs.data != nullptr)
      store_any(p.row_probs, route.row, 0, load_any<double>(p.probs, piece.token, route.column));
  });
  for (int64_t row = first_spare + piece.token; row < p.map.rows; row += p.map.tokens) {
    piece.store(p.rows, row, [](int) { return Packed<T, N>{}; });
    if (piece.index == 0 && lane() == 0 && p.probs.data != nullptr) store_any(p.row_probs, row, 0, 0.0F);
  }
}

// rows[row] = weight * tokens[token], and row_probs[row, piece] = inputs[row] . tokens[token] over the piece.
template <class T, int N>
__global__ void __launch_bounds__(kPermuteThreads)
    scatter_weighted_rows(const __grid_constant__ PermuteParams p) {
  const Piece<T, N> piece(p);
  if (!piece.exists()) return;
  const auto own = piece.load(p.tokens, piece.token);
  piece.read_routes(p.inputs, [&](int row, float weight, const auto& inputs) {
    if (p.reached != nullptr) {
      piece.store(p.rows, row, [&](int i) {
        Floats<N> values = unpack(own.of[i]);
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] *= weight;
        return pack<T>(values);
      });
      if (piece.index == 0 && lane() == 0) p.reached[row] = 1;
    }
    if (p.row_probs.data == nullptr) return;
    float dot = 0.0F;
#pragma unroll
    for (int i = 0; i < kPieceRuns; ++i) {
      const Floats<N> a = unpack(own.of[i]);
      const Floats<N> b = unpack(inputs.of[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) dot = fmaf(a[j], b[j], dot);
    }
    dot = warp_reduce<Sum>(dot);
    if (lane() == 0) store_one<float>(p.row_probs.data, row * p.row_probs.stride + piece.index, dot);
  });
}

// A lane looks at one row, and its warp clears those that need it.
template <class T, int N>
__global__ void __launch_bounds__(kPermuteThreads)
    clear_unreached_rows(const __grid_constant__ PermuteParams p) {
  const int lane = threadIdx.x % kWarpSize;
  const int row = blockIdx.x * kPermuteThreads + threadIdx.x;
  const bool is_missed = row < p.map.rows && p.reached[row] == 0;
  if (is_missed && p.row_probs.data != nullptr) store_any(p.row_probs, row, 0, 0.0F);
  for (uint32_t left = __ballot_sync(kWholeWarp, is_missed); left != 0; left &= left - 1) {
    for (int64_t col = lane * N; col < p.width; col += kWarpSize * N)
      store<T, N>(p.rows, row - lane + __ffs(left) - 1, col, {});
  }
}

// tokens[token] = the sum of weight * rows[row].
template <class T, int N>
__global__ void __launch_bounds__(kPermuteThreads) combine_rows(const __grid_constant__ PermuteParams p) {
  const Piece<T, N> piece(p);
  if (!piece.exists()) return;
  Floats<N> sums[kPieceRuns] = {};
  piece.read_routes(p.rows, [&](int, float weight, const auto& runs) {
#pragma unroll
    for (int i = 0; i < kPieceRuns; ++i) {
      const Floats<N> values = unpack(runs.of[i]);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[i][j] = fmaf(weight, values[j], sums[i][j]);
    }
  });
  piece.store(p.tokens, piece.token, [&](int i) { return pack<T>(sums[i]); });
}

// probs[token, column] = the sum of row_probs[row], or zero if there is no such route. A warp to a token.
__global__ void __launch_bounds__(kPermuteThreads) gather_probs(const __grid_constant__ PermuteParams p) {
  const Piece<float, 1> piece(p);
  if (!piece.exists()) return;
  for (int column = lane(); column < p.map.columns; column += kWarpSize)
    store_any(p.probs, piece.token, column, 0.0F);
  __syncwarp();
  piece.share_routes([&](Route route, uint32_t lanes) {
    if (!piece.is_among(lanes)) return;
    double sum = 0;
#pragma unroll 4
    for (int part = 0; part < p.row_prob_parts; ++part) sum += load_any<double>(p.row_probs, route.row, part);
    store_any(p.probs, piece.token, route.column, sum);
  });
}

}  // namespace ng

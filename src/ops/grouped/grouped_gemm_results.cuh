// How the results of Hopper's grouped product reach memory.
#pragma once

#include "ops/grouped/grouped_gemm_stages.cuh"
#include "runtime/cuda/wgmma.cuh"

namespace ng::grouped {

inline constexpr int kClearingWarps = 2;

// Zeroes what no product reaches: the rows that belong to no group, or the results of empty groups.
template <class C, class List>
__device__ void clear_the_rest(const GroupedGemmParams& p, const List& list, int warp) {
  const auto clear = [&](char* matrix, int64_t rows) {
    for (int64_t row = warp * gridDim.x + blockIdx.x; row < rows; row += kClearingWarps * gridDim.x) {
      auto* vectors = reinterpret_cast<uint4*>(matrix + row * p.out_stride);
      for (int i = lane(); i < p.n / (16 / sizeof(typename C::Out)); i += kWarpSize) vectors[i] = {};
    }
  };
  if constexpr (C::kOverRows) {
    for (int first = 0; first < p.groups.count && !p.accumulate; first += kWarpSize) {
      const bool empty = first + lane() < p.groups.count && p.groups[first + lane()].rows == 0;
      for (uint32_t left = __ballot_sync(kWholeWarp, empty); left != 0; left &= left - 1) {
        if (char* out = p.out_of(p.groups[first + __ffs(left) - 1], list)) clear(out, p.m);
      }
    }
  } else {
    const Group rest = p.groups.left_over();
    clear(p.out + rest.first_row * p.out_stride, rest.rows);
  }
}

template <class C>
inline constexpr int kPanelCols = kWindowBytes / sizeof(typename C::Out);

// Scales a warp's sums from column `col` on, adds the bias, and rounds them into a panel of 16 rows.
template <class C>
__device__ void fill_panel(const GroupedGemmParams& p, char* panel, const Floats<4>* sums, float factor,
                           int group, int col) {
  using Out = C::Out;
  // This thread's two of the 8 columns of `block`, in its upper row or in its lower one.
  const auto pair = [&](int block, int lower) {
    Floats<2> bias{};
    if constexpr (C::kBias)
      bias = unpack(load<Out, 2>(p.bias, group, min(col + 8 * block + lane() % 4 * 2, p.n - 2)));
    const float* own = sums[block].values + 2 * lower;
    return pack<Out>(Floats<2>{fmaf(own[0], factor, bias[0]), fmaf(own[1], factor, bias[1])});
  };
  if constexpr (sizeof(Out) == 2) {
    store_panel(panel, [&](int j) {
      return Words<4>{pair(2 * j, 0).words[0], pair(2 * j, 1).words[0], pair(2 * j + 1, 0).words[0],
                      pair(2 * j + 1, 1).words[0]};
    });
  } else {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store(chunk_at(panel, 8 * i + lane() / 4, 2 * j + lane() % 4 / 2), lane() % 2 * 2, pair(j, i));
    }
  }
}

// The plain ending: each warp sends its 16 rows through its own panels to the copy engine.
template <class C>
struct StoredResults {
  static constexpr int kHeldStages = 0;

  const GroupedGemmParams& p;
  const Window& window;
  Shared<C>& shared;

  __device__ void begin() const {}
  __device__ void end() const {}

  __device__ void take(const Work& work, const Floats<4>* sums, int warp, Turn) const {
    const int rows = work.rows - warp * kOutBox;
    if (rows <= 0) return;
    const Box<kOutBox> box(work.out + warp * kOutBox * p.out_stride, p.out_stride, rows);
    const int first_col = work.col;
    const float factor = work.factor;
    const int group = work.group;
#pragma unroll
    for (int n = 0; n < kTileCols / kPanelCols<C>; ++n) {
      const int col = first_col + n * kPanelCols<C>;
      char* panel = shared.results[warp][n % C::kOutPanels];
      if (lane() == 0) wait_for_stores<C::kOutPanels - 1>();
      __syncwarp();
      fill_panel<C>(p, panel, sums + n * kPanelCols<C> / 8, factor, group, col);
      publish_to_products();
      __syncwarp();
      if (lane() == 0) {
        if (col < p.n) box.store(window, col, panel, C::kOverRows && p.accumulate);
        commit_stores();
      }
    }
  }
};

}  // namespace ng::grouped

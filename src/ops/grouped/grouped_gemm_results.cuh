// How the results of Hopper's grouped product reach memory.
#pragma once

#include "ops/grouped/grouped_gemm_stages.cuh"
#include "runtime/cuda/wgmma.cuh"

namespace ng::grouped {

inline constexpr int kClearingWarps = 3;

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

// Sends a warp's 16 rows of sums through its own panels to the copy engine.
template <class C>
class ResultWriter {
 public:
  __device__ ResultWriter(const GroupedGemmParams& p, const Window& window, Shared<C>& shared, int warp)
      : p_(p), window_(window), shared_(shared), warp_(warp) {}

  // Scales the sums, adds the bias, and starts to store them.
  __device__ void write(const Work& work, const Floats<4>* sums) const {
    const int rows = work.rows - warp_ * kOutBox;
    if (rows <= 0) return;
    const Box<kOutBox> box(work.out + warp_ * kOutBox * p_.out_stride, p_.out_stride, rows);
    const int first_col = work.col;
    const float factor = work.factor;
    const int group = work.group;
#pragma unroll
    for (int n = 0; n < kTileCols / kPanelCols; ++n) {
      const int col = first_col + n * kPanelCols;
      char* panel = shared_.results[warp_][n % C::kOutPanels];
      if (lane() == 0) wait_for_stores<C::kOutPanels - 1>();
      __syncwarp();
      fill(panel, sums + n * kPanelCols / 8, factor, group, col);
      publish_to_products();
      __syncwarp();
      if (lane() == 0) {
        if (col < p_.n) box.store(window_, col, panel, C::kOverRows && p_.accumulate);
        commit_stores();
      }
    }
  }

 private:
  using Out = C::Out;
  static constexpr int kPanelCols = kWindowBytes / sizeof(Out);

  __device__ void fill(char* panel, const Floats<4>* sums, float factor, int group, int col) const {
    // This thread's two of the 8 columns of `block`, in its upper row or in its lower one.
    const auto pair = [&](int block, int lower) {
      Floats<2> bias{};
      if constexpr (C::kBias)
        bias = unpack(load<Out, 2>(p_.bias, group, min(col + 8 * block + lane() % 4 * 2, p_.n - 2)));
      const float* own = sums[block].values + 2 * lower;
      return pack<Out>(Floats<2>{fmaf(own[0], factor, bias[0]), fmaf(own[1], factor, bias[1])});
    };
    const auto chunk_at = [&](int row, int chunk) {
      return panel + row * kWindowBytes + (chunk ^ row % 8) * 16;
    };
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (sizeof(Out) == 2) {
        store_blocks(chunk_at(lane() % 16, 2 * j + lane() / 16),
                     {pair(2 * j, 0).words[0], pair(2 * j, 1).words[0], pair(2 * j + 1, 0).words[0],
                      pair(2 * j + 1, 1).words[0]});
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          store(chunk_at(8 * i + lane() / 4, 2 * j + lane() % 4 / 2), lane() % 2 * 2, pair(j, i));
      }
    }
  }

  const GroupedGemmParams& p_;
  const Window& window_;
  Shared<C>& shared_;
  int warp_;
};

}  // namespace ng::grouped

// Adds the tensor cores' partial sums, times their blocks' scales, to sums in FP32.
//
// While products run, a read of shared memory takes hundreds of cycles. So the scales of rows and squares are
// read a step before their use, and those of columns kAhead vectors before.
#pragma once

#include "ops/grouped/grouped_gemm_stages.cuh"
#include "runtime/cuda/wgmma.cuh"

namespace ng::grouped {

template <class C>
class Promoter {
  using Scales = Shared<C>::Scales;

 public:
  __device__ Promoter(const Scales& first, int warp) : row_(warp * 16 + lane() / 4) {
    read_lines(first);
#pragma unroll
    for (int n = 0; n < kAhead; ++n) read_columns(first, n);
  }

  // Those of the next step.
  __device__ void read_lines(const Scales& scales) {
    if constexpr (C::kScaled) next_rows_ = {scales.a[row_], scales.a[row_ + 8]};
    if constexpr (C::kSums == Sums::kSquares) next_squares_ = {scales.b[0], scales.b[1]};
  }

  __device__ void begin_step() {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows_[i / 2][i % 2] = next_rows_[i % 2] * next_squares_[i / 2];
  }

  __device__ void add(Floats<4>* sums, const Floats<4>* part, int half, const Scales& own,
                      const Scales& next) {
    constexpr int kBlocks = kHalf / 8 / kVectors;  // Of sums, to a vector.
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      const int vector = half * kVectors + n;
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        float& sum = sums[n * kBlocks + i / 4][i % 4];
        const float scale =
            rows_[half][i / 2 % 2] * (C::kByColumn ? columns_[vector % kAhead][i / 4 * 2 + i % 2] : 1.0F);
        sum = fmaf(part[n * kBlocks + i / 4][i % 4], scale, sum);
        pin(sum);
      }
      read_columns(vector + kAhead < 2 * kVectors ? own : next, (vector + kAhead) % (2 * kVectors));
    }
  }

 private:
  static constexpr int kVectors = C::kByColumn ? kHalf / 16 : 1;  // A thread's, to a half.
  static constexpr int kAhead = 4;

  __device__ void read_columns(const Scales& scales, int vector) {
    if constexpr (C::kByColumn) columns_[vector % kAhead] = read_now(scales.b + 16 * vector + lane() % 4 * 4);
  }

  int row_;
  Floats<2> next_rows_{1.0F, 1.0F};
  Floats<2> next_squares_{1.0F, 1.0F};
  Floats<2> rows_[2];  // For each half.
  Floats<4> columns_[kAhead];
};

}  // namespace ng::grouped

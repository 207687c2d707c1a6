// FP8 matrices as Hopper's tensor cores read them, and the two products that attention is made of.
#pragma once

#include "ops/attention/attention_schedule.cuh"
#include "ops/attention/attention_softmax.cuh"
#include "ops/fp8_attention/sm90_params.h"
#include "ops/search_params.h"

namespace ng::fp8 {

using tiled::column_step, tiled::kQuad, tiled::quad_lane, tiled::warp;

// A weight of 1 has the code 2^8.
inline constexpr float kWeightBits = 8;

// All that a kernel is specialised on. Wide is the type of what it writes, or of the `out` that it reads.
template <class WideType, class GradType, Goal kGoalOf, int... kNumbers>
struct Config {
  using Wide = WideType;
  using Grad = GradType;

  static constexpr Shape kShape{kGoalOf, kNumbers...};
  static constexpr Goal kGoal = kGoalOf;
  static constexpr bool kBackward = kShape.is_backward();
  static constexpr bool kTransposed = kShape.is_transposed();
  static constexpr int kGroups = kShape.groups;
  // Two warpgroups cannot cover each other's waits, but have the registers to start a tile's last product
  // with the next one's first. It then runs beside that tile's exponentials.
  static constexpr bool kLags = kTransposed && kGroups == 2;
  static constexpr int kColumns = kShape.columns;
  static constexpr int kStages = kShape.stages;
  static constexpr int kKeyWidth = kShape.key_width;
  static constexpr int kValueWidth = kShape.value_width;
  static constexpr int kThreads = kShape.threads();
  static constexpr int kSums = kShape.sums();
  static constexpr int kOwnBytes = kOwnedRows * kShape.own_width();
  static constexpr int kTileWidth = kShape.tile_width();
  static constexpr int kSharedBytes = kShape.shared_bytes();
  // Where a tile's matrices start.
  static constexpr int kSecond = kColumns * kKeyWidth;
  static constexpr int kFirstTranspose = kColumns * kShape.own_width();
  static constexpr int kSecondTranspose = kColumns * kShape.second_transpose();

  static constexpr int kStrips = 1;  // For tiled::Fragment.
  static constexpr int kOwnRows = 2;
};

template <class C, int kWidth>
using Fragment = tiled::Fragment<C, kWidth>;

// The row of its warpgroup that a thread's row `i` of a Fragment stands for.
__device__ inline int own_row(int i) { return warp() % 4 * 16 + i * 8 + lane() / kQuad; }

// A thread's sums are pairs of columns, and its operands runs of four. Transposes hold each 16 columns in
// this order, so that sums become operands where they are.
__device__ inline int place_in_run(int column) { return place_of_column(column % 16); }

// A sequence's first row among the padded ones. For packed ones, this needs no sum over those before.
__device__ inline int64_t padded_origin(const Side& side, int sequence) {
  if (!side.packed) return sequence * round_up(side.rows, kLaidRows);
  return (int64_t{sequence} + side.span(sequence).first / kLaidRows) * kLaidRows;
}

// The last sequence whose start(sequence) is not after `place`, or else the first.
template <class Start>
__device__ int find_sequence(const AttentionParams& p, int64_t place, Start start) {
  return partition_index(1, static_cast<int>(p.sequences), [&](int i) { return start(i) <= place; }) - 1;
}

// A matrix whose rows have kWidth bytes, with their chunks of 16 swizzled. It is aligned to 1024 bytes.
template <int kWidth>
struct Matrix {
  static_assert(kWidth == 64 || kWidth == 128);
  static constexpr int kChunks = kWidth / 16;

  char* data;

  __device__ static constexpr int offset(int row, int chunk) {
    return row * kWidth + (chunk ^ row * kWidth / 128 % kChunks) * 16;
  }

  // For the instruction that takes bytes 32 * step on of each row.
  __device__ uint64_t descriptor(int step) const {
    constexpr uint64_t kSwizzle = kWidth == 128 ? 1 : 2;
    constexpr uint64_t kEightRows = 8 * kWidth / 16;
    return kSwizzle << 62 | kEightRows << 32 |
           ((shared_address(data) % (1U << 18) / 16 | 1 << 16) + 2 * step);
  }

  // Starts to fill kRows rows with `count` of a head's, from `first` on, and with zeros. kThreads call.
  template <int kRows, int kThreads>
  __device__ void fill(const HeadsRef& tensor, int sequence, int head, int first, int count,
                       int64_t size) const {
    const int chunk = threadIdx.x % kChunks;
    const int own = threadIdx.x % kThreads / kChunks;
    const auto* from =
        static_cast<const char*>(tensor.first.data) + tensor.offset(sequence, head, first + own);
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / kChunks) {
      copy_async(data + offset(own, chunk) + row * kWidth, from + row * tensor.first.stride + 16 * chunk,
                 own + row < count && 16 * chunk < size);
    }
  }
};

// Starts scores = own * other^T.
template <class A, class B, class C, int kWidth>
__device__ void dots(Fragment<C, C::kColumns>& scores, Matrix<kWidth> own, Matrix<kWidth> other) {
  open_products();
  wgmma_fp8<A, B, C::kColumns, false>(scores.blocks[0], own.descriptor(0), other.descriptor(0));
#pragma unroll
  for (int step = 1; step < kWidth / 32; ++step) {
    wgmma_fp8<A, B, C::kColumns, true>(scores.blocks[0], own.descriptor(step), other.descriptor(step));
  }
  commit_products();
}

// Scores, rounded to T as the first operand of accumulate().
template <class T, class C>
struct Weights {
  static constexpr int kSteps = C::kColumns / 32;

  Words<4> codes[kSteps] = {};

  __device__ Weights& take(Fragment<C, C::kColumns>& x) {
#pragma unroll
    for (int n = 0; n < 4 * kSteps; ++n) {
      const int i = n % 2;
      const int j = n / 2 * 4;
      const uint16_t low = pack_pair<T>(x(i, j), x(i, j + 1));
      const uint16_t high = pack_pair<T>(x(i, j + 2), x(i, j + 3));
      // In this form the join is free: the second conversion merges the first one's result.
      asm volatile("mov.b32 %0, {%1, %2};" : "=r"(codes[n / 4][n % 4]) : "h"(low), "h"(high));
    }
    return *this;
  }
};

// Starts sums = weights * transpose^T, plus sums if kAdds.
template <class B, bool kAdds = true, class A, class C, int kWidth>
__device__ void accumulate(Fragment<C, kWidth>& sums, const Weights<A, C>& weights,
                           Matrix<C::kColumns> transpose) {
  if constexpr (kAdds) sums.for_each([](float& x, int, int) { pin(x); });
  open_products();
  wgmma_fp8<A, B, kWidth, kAdds>(sums.blocks[0], weights.codes[0], transpose.descriptor(0));
#pragma unroll
  for (int step = 1; step < weights.kSteps; ++step) {
    wgmma_fp8<A, B, kWidth, true>(sums.blocks[0], weights.codes[step], transpose.descriptor(step));
  }
  commit_products();
}

// Waits until these results of products can be read. kPending later products may go on.
template <int kPending = 0, class... Results>
__device__ void finish(Results&... results) {
  wait_for_products<kPending>();
  (results.for_each([](float& x, int, int) { pin(x); }), ...);
}

// The row of a transpose that holds a head's element. Each thread's sums are then runs of eight elements.
__device__ constexpr int transposed_row(int element) {
  return element / 32 * 32 + element % 8 / 2 * 8 + element % 32 / 8 * 2 + element % 2;
}

// Writes convert(x) for each x in row `i` of sums that accumulate() has made.
template <class C, int kWidth, class Convert>
__device__ void write_row(const HeadsRef& tensor, int64_t offset, int64_t size, Fragment<C, kWidth>& sums,
                          int i, Convert convert) {
#pragma unroll
  for (int run = 0; run < kWidth / 32; ++run) {
    Floats<8> values;
#pragma unroll
    for (int k = 0; k < 8; ++k) values[k] = convert(sums(i, 8 * run + k));
    const int col = 32 * run + 8 * quad_lane();
    if (col < size) store(tensor.first.data, offset + col, pack<typename C::Wide>(values));
  }
}

// What turns a dot product of codes into a score, in bits. It is never 0, which would make NaN of a mask.
__device__ inline float score_factor(const AttentionParams& p, const Params& f) {
  const float factor = *f.query_scale_inv * *f.key_scale_inv * (p.scale * kLog2E);
  return factor < 0x1p-126F ? 0x1p-126F : factor;
}

}  // namespace ng::fp8

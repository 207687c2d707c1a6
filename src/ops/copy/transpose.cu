// Strided copy with a cast, between tensors whose innermost axes differ.
//
// Algorithm: a block takes a square tile. A thread loads kWidth runs of kWidth elements, transposes them in
//   registers, and hands them through shared memory to threads that lie along the destination's rows.
// Traffic: each element is read once and written once, in rows of 128 bytes or more for all but single bytes.
// Limits: with kWidth > 1, both innermost axes are contiguous, and made of aligned runs.
#include "ops/copy/copy_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class T, int N>
struct alignas(sizeof(T) * N) Elements {
  T at[N];
};

template <class To, class From>
__device__ To converted(const From& value) {
  if constexpr (kSame<From, To>) {
    return value;
  } else {
    return pack<To>(unpack(Packed<From, 1>{value})).element;
  }
}

template <class From, class To, int kWidth>
__global__ void __launch_bounds__(kTransposeThreads) transpose(const __grid_constant__ CopyParams p) {
  using In = Elements<From, kWidth>;
  using Out = Elements<To, kWidth>;
  constexpr int kSide = transpose_side(kWidth);
  constexpr int kRuns = kSide / kWidth;
  constexpr int kRowsAtOnce = kTransposeThreads / kRuns;
  constexpr int kSquares = kRuns / kRowsAtOnce;
  __shared__ Out rows[kSide][kRuns];
  // Threads that write a column of runs each get a bank of their own.
  const auto place = [&](int row, int run) -> Out& {
    constexpr int kPerBank = sizeof(Out) < 4 ? 4 / sizeof(Out) : 1;
    return rows[row][run ^ (row / kWidth * kPerBank) % kRuns];
  };

  const CopyTile tile = tile_at(p, kSide, blockIdx.x);
  const int run = threadIdx.x % kRuns;
  const int first_row = threadIdx.x / kRuns;

  const From* source = static_cast<const From*>(p.source) + tile.corner.source +
                       first_row * kWidth * p.source_strides[0] + run * kWidth * p.source_strides[1];
  In squares[kSquares][kWidth] = {};
#pragma unroll
  for (int s = 0; s < kSquares; ++s) {
    if ((first_row + s * kRowsAtOnce) * kWidth >= tile.sides[0] || run * kWidth >= tile.sides[1]) continue;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      squares[s][i] =
          *reinterpret_cast<const In*>(source + (s * kRowsAtOnce * kWidth + i) * p.source_strides[0]);
  }
#pragma unroll
  for (int s = 0; s < kSquares; ++s) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      Out column;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) column.at[i] = converted<To>(squares[s][i].at[j]);
      place(run * kWidth + j, first_row + s * kRowsAtOnce) = column;
    }
  }
  __syncthreads();

  To* destination = static_cast<To*>(p.destination) + tile.corner.destination +
                    first_row * p.destination_strides[1] + run * kWidth * p.destination_strides[0];
  if (run * kWidth >= tile.sides[0]) return;
#pragma unroll
  for (int row = 0; row < kSide; row += kRowsAtOnce) {
    if (first_row + row < tile.sides[1])
      *reinterpret_cast<Out*>(destination + row * p.destination_strides[1]) = place(first_row + row, run);
  }
}

}  // namespace ng

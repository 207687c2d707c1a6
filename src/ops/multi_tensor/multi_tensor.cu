// Scaling, FP8 casts and L2 norms over lists of tensors.
//
// Algorithm: a block takes one chunk of one tensor (table.cuh). For norms it leaves a sum of squares, and a
//   second launch adds ranges of those in FP64. The only atomics are maxima, so results repeat bit for bit.
// Traffic: each element is read once, and for scaling and casts written once.
#include "ops/multi_tensor/multi_tensor_params.h"
#include "ops/multi_tensor/table.cuh"

namespace ng {

template <class In, class Out>
__global__ void __launch_bounds__(kTableThreads) scale_tensors(const __grid_constant__ ListScaleParams p) {
  visit_chunk<kListScaleRuns, In, Out>(p.table, [&](const ListedArray* arrays, auto at) {
    ListedRun<In> runs[kListScaleRuns];
#pragma unroll
    for (int r = 0; r < kListScaleRuns; ++r) runs[r] = at.run(r).template read<In>(arrays[0]);
    const float factor = p.factor.value();
    uint32_t largest = 0;
#pragma unroll
    for (int r = 0; r < kListScaleRuns; ++r) {
      Floats<kTableRun> x = runs[r].values();
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) {
        x[i] *= factor;
        largest = max(largest, magnitude_bits(x[i]));
      }
      at.run(r).template write<Out>(arrays[1], x);
    }
    p.factor.report(largest);
  });
}

template <class In, class Fp8>
__global__ void __launch_bounds__(kTableThreads) cast_tensors(const __grid_constant__ ListCastParams p) {
  const int number = p.table.row_of(blockIdx.x);
  const ListCastParams::Numbers& numbers = p.numbers[number];
  const float scale = *numbers.scale;
  float amax = 0;
  visit_chunk<kListScaleRuns, In, Fp8>(p.table, [&](const ListedArray* arrays, auto at) {
    ListedRun<In> runs[kListScaleRuns];
#pragma unroll
    for (int r = 0; r < kListScaleRuns; ++r) runs[r] = at.run(r).template read<In>(arrays[0]);
#pragma unroll
    for (int r = 0; r < kListScaleRuns; ++r) {
      Floats<kTableRun> x = runs[r].values();
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) {
        amax = fmaxf(amax, fabsf(x[i]));
        x[i] *= scale;
      }
      at.run(r).write_bits(arrays[1], pack<Fp8>(x));
    }
  });
  raise_amax<kTableThreads>(numbers.amax, amax);
  if (threadIdx.x == 0 && blockIdx.x == p.table.first_chunks[number]) *numbers.scale_inv = 1.0F / scale;
}

template <class T>
__global__ void __launch_bounds__(kTableThreads) sum_squares(const __grid_constant__ ListSquaresParams p) {
  float sum = 0;
  visit_chunk<kListNormRuns, T>(p.table, [&](const ListedArray* arrays, auto at) {
    ListedRun<T> runs[kListNormRuns];
#pragma unroll
    for (int r = 0; r < kListNormRuns; ++r) runs[r] = at.run(r).template read<T>(arrays[0]);
    const float factor = p.factor.value();
#pragma unroll
    for (int r = 0; r < kListNormRuns; ++r) {
      const Floats<kTableRun> x = runs[r].values();
#pragma unroll
      for (int i = 0; i < kTableRun; ++i) sum = fmaf(x[i] * factor, x[i] * factor, sum);
    }
  });
  using Reducer = TeamReducer<kTableThreads>;
  __shared__ Reducer::Storage storage;
  sum = Reducer(storage).reduce<Sum>({sum})[0];
  if (threadIdx.x == 0) p.sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kListNormThreads) finish_norms(const __grid_constant__ ListNormParams p) {
  static_assert(kListNormThreads == kWarpSize * kWarpSize);
  const auto& [begin, end, norm] = p.ranges[blockIdx.x];
  double sum = 0;
#pragma unroll 8
  for (int i = begin + threadIdx.x; i < end; i += kListNormThreads) sum += p.sums[i];
  __shared__ double of_warps[kWarpSize];
  sum = warp_reduce<Sum>(sum);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const auto root = static_cast<float>(sqrt(warp_reduce<Sum>(of_warps[threadIdx.x])));
  if (threadIdx.x != 0) return;
  *norm = root;
  p.factor.report(magnitude_bits(root));
}

}  // namespace ng

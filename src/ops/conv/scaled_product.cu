// a * b in FP16 with a scale for each row: one launch finds the peaks, and with kWrites a second applies
// them.
//
// kLanes threads share a piece of a row: a warp where its samples are neighbours, and otherwise one.
#include "ops/conv/scale.cuh"
#include "ops/conv/scaled_product_params.h"

namespace ng {

template <int kLanes, bool kWrites>
__global__ void __launch_bounds__(kScaledProductThreads)
    scaled_product(const __grid_constant__ ScaledProductParams p) {
  const int64_t piece = (int64_t{blockIdx.x} * kScaledProductThreads + threadIdx.x) / kLanes;
  const int64_t row = piece % p.rows;
  const int64_t first = piece / p.rows * kLanes * kScaledProductSamples + threadIdx.x % kLanes;
  f16* const a = p.a.at<f16>(row / p.channels, row % p.channels, first);
  const f16* const b = p.b.at<f16>(row / p.channels, row % p.channels, first);
  const auto exists = [&](int i) { return first + i * kLanes < p.length; };

  Floats<kScaledProductSamples> products{};
#pragma unroll
  for (int i = 0; i < kScaledProductSamples; ++i) {
    if (exists(i))
      products[i] =
          load_one<f16>(a, i * kLanes * p.a.time_stride) * load_one<f16>(b, i * kLanes * p.b.time_stride);
  }
  if constexpr (kWrites) {
    const float factor = Scale<f16>(p.peaks[row]).factor();
#pragma unroll
    for (int i = 0; i < kScaledProductSamples; ++i) {
      if (exists(i)) store_one<f16>(a, i * kLanes * p.a.time_stride, products[i] * factor);
    }
  } else {
    // An infinity must not spoil the other sequences of a packed row.
    float peak = 0;
#pragma unroll
    for (const float product : products.values) {
      if (bits_of(fabsf(product)) < kInfinityBits) peak = fmaxf(peak, fabsf(product));
    }
    peak = warp_reduce<Max, kLanes>(peak);
    // Non-negative floats compare as their bits do, and a maximum does not depend on the order.
    if (threadIdx.x % kLanes == 0) atomicMax(reinterpret_cast<uint32_t*>(p.peaks + row), bits_of(peak));
  }
}

}  // namespace ng

// How a team of lanes holds one head, and what it does to it there: rotation and normalization.
#pragma once

#include "ops/qk_norm/qk_norm_params.h"
#include "ops/rope/angles.cuh"
#include "runtime/cuda/reduce.cuh"

namespace ng {

// A team of `lanes` lanes holds a head, as `runs` runs of `width` channels in each. It takes `bundle`
// neighbouring heads of one token at once.
template <int width, int lanes, int runs, int bundle>
struct HeadLayout {
  static constexpr int kWidth = width;
  static constexpr int kLanes = lanes;
  static constexpr int kRuns = runs;
  static constexpr int kBundle = bundle;
  static constexpr int kValues = runs * width;
  using Values = Floats<kValues>;

  __device__ static int channel_of(int run) { return (run * kLanes + threadIdx.x % kLanes) * kWidth; }
};

// A lane's part of one head, as it lies in memory. Channels past the head's end are zero.
template <class T, class Layout>
struct HeadPart {
  static constexpr int V = Layout::kWidth;
  Packed<T, V> runs[Layout::kRuns] = {};

  // `head` points to this lane's first channel of it.
  __device__ void load(const T* head, int size) {
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      if (Layout::channel_of(run) < size) runs[run] = ng::load<T, V>(head, run * Layout::kLanes * V);
    }
  }

  __device__ void store(T* head, int size) const {
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      if (Layout::channel_of(run) < size) store_global(head, run * Layout::kLanes * V, runs[run]);
    }
  }

  __device__ Layout::Values values() const {
    typename Layout::Values x;
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) x[i] = unpack(runs[i / V])[i % V];
    return x;
  }

  __device__ void assign(const Layout::Values& x) {
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      Floats<V> part;
#pragma unroll
      for (int i = 0; i < V; ++i) part[i] = x[run * V + i];
      runs[run] = pack<T>(part);
    }
  }
};

// The rotation of one token's heads. Whole warps must call it.
template <class Layout, bool kInterleaved>
class Rotation {
  static constexpr int V = Layout::kWidth;
  using Values = Layout::Values;

 public:
  __device__ Rotation(const RopeParams& p, int kind, int token) : p_(p) {
    const int position = p.positions[token];
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const int channel = Layout::channel_of(run);
      partners_[run] = partner_of(kInterleaved, p.rotated, channel) / uint32_t{V};
      const Floats<V> angles =
          unpack(load_angles<V>(static_cast<const float*>(p.angles[kind].data) + channel,
                                p.angles[kind].stride, channel < p.rotated ? position : kPaddingToken));
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const float angle = reduce_angle(angles[i]);
        const bool lower = kInterleaved ? (V > 1 ? i : channel) % 2 == 0 : channel < p.rotated / 2;
        cosines_[run * V + i] = __cosf(angle);
        sines_[run * V + i] = __sinf(lower ? -angle : angle);
      }
    }
  }

  __device__ void apply(Values& x) const {
    const Values partners = exchange(x);
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) {
      if (rotates(i / V)) x[i] = fmaf(partners[i], sines_[i], x[i] * cosines_[i]);
    }
  }

  __device__ void apply_transposed(Values& x) const {
    Values offered;
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) offered[i] = x[i] * sines_[i];
    const Values taken = exchange(offered);
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) {
      if (rotates(i / V)) x[i] = fmaf(x[i], cosines_[i], taken[i]);
    }
  }

 private:
  __device__ bool rotates(int run) const { return Layout::channel_of(run) < p_.rotated; }

  // What each channel's partner has in `x`. Registers cannot be indexed, so a lane with several runs is
  // offered each of its partner lane's, and keeps one.
  __device__ Values exchange(const Values& x) const {
    Values partners = x;
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) {
      if constexpr (kInterleaved && V > 1) {
        partners[i] = x[i ^ 1];
      } else {
        const uint32_t partner = partners_[i / V];
#pragma unroll
        for (int run = 0; run < Layout::kRuns; ++run) {
          const float offer = __shfl_sync(kWholeWarp, x[run * V + i % V], partner, Layout::kLanes);
          if (run == 0 || partner / Layout::kLanes == run) partners[i] = offer;
        }
      }
    }
    return partners;
  }

  const RopeParams& p_;
  uint32_t partners_[Layout::kRuns];  // Which of the head's runs each one pairs with.
  Values cosines_;
  Values sines_;  // With the sign that the partner takes.
};

// Centers and scales a head in place, and returns the scale. Whole warps must call it.
template <class Layout, bool kCenters>
__device__ float standardize(const QkNormParams& p, int size, typename Layout::Values& x) {
  if constexpr (kCenters) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) sum += x[i];
    const float mean = warp_reduce<Sum, Layout::kLanes>(sum) * p.weight;
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) {
      if (Layout::channel_of(i / Layout::kWidth) < size) x[i] -= mean;
    }
  }
  float squares = 0.0F;
#pragma unroll
  for (int i = 0; i < Layout::kValues; ++i) squares = fmaf(x[i], x[i], squares);
  const float scale = rsqrtf(fmaf(warp_reduce<Sum, Layout::kLanes>(squares), p.weight, p.epsilon));
#pragma unroll
  for (int i = 0; i < Layout::kValues; ++i) x[i] *= scale;
  return scale;
}

// Turns the gradient of what standardize() made, `normalized`, into that of its input.
template <class Layout, bool kCenters>
__device__ void standardize_backward(const QkNormParams& p, const typename Layout::Values& normalized,
                                     float scale, typename Layout::Values& grad) {
  float along_x = 0.0F;
  float along_ones = 0.0F;
#pragma unroll
  for (int i = 0; i < Layout::kValues; ++i) {
    along_x = fmaf(grad[i], normalized[i], along_x);
    if constexpr (kCenters) along_ones += grad[i];
  }
  along_x = warp_reduce<Sum, Layout::kLanes>(along_x) * p.weight;
  if constexpr (kCenters) along_ones = warp_reduce<Sum, Layout::kLanes>(along_ones) * p.weight;
#pragma unroll
  for (int i = 0; i < Layout::kValues; ++i)
    grad[i] = scale * (grad[i] - along_ones - normalized[i] * along_x);
}

}  // namespace ng

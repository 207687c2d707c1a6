// A norm over each query and key head, with RoPE before or after it, forward and backward.
//
// Algorithm: a few lanes hold a head in registers, so statistics and RoPE's partners are shuffles. They take
//   a bundle of one token's heads, which gives loads to keep in flight and shares the sines and cosines. A
//   warp works on one kind of head and never diverges. Backward finds the statistics again, keeps each
//   channel's sums for gamma and beta in registers, and writes one row of partials for each block.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x.
// Limits: heads of up to 1,024 channels. No atomics, so results repeat bit for bit.
#include "ops/qk_norm/head_rows.cuh"

namespace ng {

template <class GammaType, bool normalizes, bool centers, bool rotates, bool interleaved, bool rope_first>
struct HeadSteps {
  using Gamma = GammaType;
  static constexpr bool kNormalizes = normalizes;
  static constexpr bool kCenters = centers;
  static constexpr bool kInterleaved = interleaved;
  static constexpr bool kRotatesFirst = rotates && rope_first;
  static constexpr bool kRotatesLast = rotates && !rope_first;
};

inline constexpr int kQkNormWarps = kQkNormThreads / kWarpSize;

// A team's share of a block's task. One past the last token works on zeros, and writes nothing.
template <class T, class Layout>
class Bundle {
 public:
  using Heads = HeadPart<T, Layout>[Layout::kBundle];

  __device__ Bundle(const RopeParams& rope, const QkNormParams& p, int kind, int task)
      : rope_(rope), kind_(kind) {
    // The shuffle tells the compiler that a warp's lanes agree.
    const int warp = (task - (kind == 0 ? 0 : p.task_ends[kind - 1])) * kQkNormWarps +
                     __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
    const uint32_t token = p.bundles[kind].quotient(warp) * uint32_t{kWarpSize / Layout::kLanes} +
                           threadIdx.x % kWarpSize / Layout::kLanes;
    first_ = p.bundles[kind].remainder(warp) * Layout::kBundle;
    count_ = p.heads[kind] - first_;
    size_ = token < p.tokens ? rope.head_size.value : 0;
    token_ = min(token, p.tokens - 1U);
  }

  __device__ int token() const { return token_; }
  __device__ bool is_real() const { return size_ > 0; }

  // The same heads throughout a warp.
  template <class Visit>
  __device__ void for_each_head(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Layout::kBundle; ++i) {
      if (i < count_) visit(i);
    }
  }

  template <bool kPacked>
  __device__ void load(const MatrixRef& matrix, Heads& heads) const {
#pragma unroll
    for (int i = 0; i < Layout::kBundle; ++i)
      heads[i].load(address<kPacked>(matrix, i), i < count_ ? size_ : 0);
  }

  template <bool kPacked>
  __device__ void store(const MatrixRef& matrix, int i, const HeadPart<T, Layout>& head) const {
    head.store(address<kPacked>(matrix, i), size_);
  }

  template <bool kToPacked>
  __device__ void copy(const MatrixRef& source, const MatrixRef& destination) const {
    Heads heads;
    load<!kToPacked>(source, heads);
    for_each_head([&](int i) { store<kToPacked>(destination, i, heads[i]); });
  }

 private:
  template <bool kPacked>
  __device__ T* address(const MatrixRef& matrix, int i) const {
    T* row = static_cast<T*>(matrix.data) + token_ * matrix.stride + Layout::channel_of(0);
    const uint32_t head = kPacked ? rope_.places[kind_][first_ + i] : first_ + i;
    return row + head * rope_.head_size.value;
  }

  const RopeParams& rope_;
  int kind_;
  int token_;
  int first_;
  int count_;
  int size_;
};

// A lane's channels of gamma or beta, plus `offset`. An absent parameter is zero.
template <class Gamma, class Layout>
__device__ Layout::Values load_parameter(const MatrixRef& parameter, int size, float offset) {
  if constexpr (kPresent<Gamma>) {
    HeadPart<Gamma, Layout> part;
    part.load(static_cast<const Gamma*>(parameter.data) + Layout::channel_of(0),
              parameter.data == nullptr ? 0 : size);
    typename Layout::Values values = part.values();
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) values[i] += offset;
    return values;
  } else {
    return {};
  }
}

template <class Steps, class Layout>
__device__ auto rotation_of(const RopeParams& rope, int kind, int token) {
  if constexpr (Steps::kRotatesFirst || Steps::kRotatesLast) {
    return Rotation<Layout, Steps::kInterleaved>(rope, kind, token);
  } else {
    return none{};
  }
}

template <class T, class Steps, class Layout>
__global__ void __launch_bounds__(kQkNormThreads)
    normalize_heads(const __grid_constant__ RopeParams rope, const __grid_constant__ QkNormParams p) {
  using Gamma = Steps::Gamma;
  const int task = blockIdx.x;
  const int kind = (task >= p.task_ends[0]) + (task >= p.task_ends[1]);
  const int size = rope.head_size.value;
  const Bundle<T, Layout> bundle(rope, p, kind, task);
  if (kind == 2) return bundle.template copy<false>(rope.x, p.sorted[2]);

  typename Bundle<T, Layout>::Heads heads;
  bundle.template load<true>(rope.x, heads);
  const auto gamma = load_parameter<Gamma, Layout>(p.gamma[kind], size, p.gamma_offset);
  const auto beta = load_parameter<Gamma, Layout>(p.beta[kind], size, 0.0F);
  const auto rotation = rotation_of<Steps, Layout>(rope, kind, bundle.token());
  bundle.for_each_head([&](int head) {
    typename Layout::Values x = heads[head].values();
    if constexpr (Steps::kRotatesFirst) rotation.apply(x);
    if constexpr (Steps::kNormalizes) standardize<Layout, Steps::kCenters>(p, size, x);
    if constexpr (kPresent<Gamma>) {
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i)
        x[i] = Steps::kCenters ? fmaf(x[i], gamma[i], beta[i]) : x[i] * gamma[i];
    }
    if constexpr (Steps::kRotatesLast) rotation.apply(x);
    heads[head].assign(x);
    bundle.template store<false>(p.sorted[kind], head, heads[head]);
  });
}

// Adds up every team's sums for each channel, and writes `size` totals. The whole block must call it.
template <class Layout>
__device__ void write_channel_sums(const typename Layout::Values& sums, float* totals, int size) {
  constexpr int kChannels = Layout::kLanes * Layout::kValues;
  __shared__ float shares[kQkNormWarps][kChannels];
  __syncthreads();  // The last call may still be reading.
#pragma unroll
  for (int i = 0; i < Layout::kValues; ++i) {
    float sum = sums[i];
#pragma unroll
    for (int distance = Layout::kLanes; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % kWarpSize < Layout::kLanes)
      shares[threadIdx.x / kWarpSize][Layout::channel_of(i / Layout::kWidth) + i % Layout::kWidth] = sum;
  }
  __syncthreads();
#pragma unroll 1
  for (int channel = threadIdx.x; channel < size; channel += kQkNormThreads) {
    float total = 0.0F;
#pragma unroll
    for (int warp = 0; warp < kQkNormWarps; ++warp) total += shares[warp][channel];
    totals[channel] = total;
  }
}

template <class T, class Steps, class Layout, int kResidentBlocks>
__global__ void __launch_bounds__(kQkNormThreads, Layout::kValues <= 8 ? kResidentBlocks : 1)
    normalize_heads_backward(const __grid_constant__ RopeParams rope,
                             const __grid_constant__ QkNormParams p) {
  using Gamma = Steps::Gamma;
  using Values = Layout::Values;
  const int size = rope.head_size.value;
  int task = blockIdx.x;
#pragma unroll 1
  for (int kind = 0; kind < 2; ++kind) {
    const Values gamma = load_parameter<Gamma, Layout>(p.gamma[kind], size, p.gamma_offset);
    Values gamma_sums = {};
    Values beta_sums = {};
    for (; task < p.task_ends[kind]; task += gridDim.x) {
      const Bundle<T, Layout> bundle(rope, p, kind, task);
      typename Bundle<T, Layout>::Heads inputs;
      typename Bundle<T, Layout>::Heads grads;
      if constexpr (Steps::kNormalizes) bundle.template load<true>(rope.x, inputs);
      bundle.template load<false>(p.sorted[kind], grads);
      const auto rotation = rotation_of<Steps, Layout>(rope, kind, bundle.token());
      bundle.for_each_head([&](int head) {
        Values grad = grads[head].values();
        if constexpr (Steps::kRotatesLast) rotation.apply_transposed(grad);
        if constexpr (Steps::kNormalizes) {
          Values x = inputs[head].values();
          if constexpr (Steps::kRotatesFirst) rotation.apply(x);
          const float scale = standardize<Layout, Steps::kCenters>(p, size, x);
          if constexpr (kPresent<Gamma>) {
#pragma unroll
            for (int i = 0; i < Layout::kValues; ++i) {
              if (bundle.is_real()) gamma_sums[i] = fmaf(grad[i], x[i], gamma_sums[i]);
              if (bundle.is_real()) beta_sums[i] += grad[i];
              grad[i] *= gamma[i];
            }
          }
          standardize_backward<Layout, Steps::kCenters>(p, x, scale, grad);
        }
        if constexpr (Steps::kRotatesFirst) rotation.apply_transposed(grad);
        grads[head].assign(grad);
        bundle.template store<true>(p.grad_x, head, grads[head]);
      });
    }
    if constexpr (kPresent<Gamma>) {
      float* partials = p.partials + (blockIdx.x * 4 + kind * 2) * size;
      write_channel_sums<Layout>(gamma_sums, partials, size);
      if constexpr (Steps::kCenters) write_channel_sums<Layout>(beta_sums, partials + size, size);
    }
  }
  for (; task < p.task_ends[2]; task += gridDim.x)
    Bundle<T, Layout>(rope, p, 2, task).template copy<true>(p.sorted[2], p.grad_x);
}

}  // namespace ng

// The scaled, masked softmax, forward and backward.
//
// Algorithm: a team of 8 to 1,024 threads holds a row in registers. For a longer row each thread keeps a
//   running maximum and a sum about it, and a second sweep reads the row again. Each row finds its own vector
//   boundary, so an odd length costs little.
// Traffic: forward reads x and writes y; backward reads y and grad_y, and writes grad_x. What causality hides
//   is not read. Rows of over 64 KiB are read twice, from L2 while they fit there.
// Limits: none on shape. No atomics, so results repeat bit for bit.
#include "ops/softmax/softmax_rows.cuh"

namespace ng {

enum class MaskReading { kAbsent, kByRuns, kByBytes, kByStridedBytes };

template <int N>
__device__ bool is_set(const Packed<uint8_t, N>& flags, int i) {
  if constexpr (N == 1) {
    return flags.element != 0;
  } else {
    return (flags.words[i / 4] & 0xFFU << i % 4 * 8) != 0;
  }
}

template <MaskReading kMask, int N>
__device__ Packed<uint8_t, N> load_flags(const uint8_t* mask, int64_t stride, int64_t col) {
  if constexpr (kMask == MaskReading::kByBytes) stride = 1;
  if constexpr (kMask == MaskReading::kByRuns) {
    return load<uint8_t, N>(mask, col);
  } else if constexpr (N == 1) {
    return {mask[col * stride]};
  } else {
    Packed<uint8_t, N> flags = {};
#pragma unroll
    for (int i = 0; i < N; ++i) flags.words[i / 4] |= uint32_t{mask[(col + i) * stride]} << i % 4 * 8;
    return flags;
  }
}

// A thread's scaled scores in one chunk, with minus infinity for those that are masked or not there.
template <MaskReading kMask, class T, class Layout>
__device__ Layout::Values load_scores(const SoftmaxParams& p, const TeamRow<T, Layout>& row,
                                      typename Layout::Index chunk) {
  using Index = Layout::Index;
  const Held<T, Layout> x = row.load(p.x, chunk);
  Held<uint8_t, Layout> mask;
  if constexpr (kMask != MaskReading::kAbsent) {
    row.for_each_piece(chunk, mask, [&]<int N>(Packed<uint8_t, N>& flags, int, Index col, int shown) {
      if (shown > 0) flags = load_flags<kMask, N>(row.mask(), p.mask_strides[3], col);
    });
  }
  typename Layout::Values scores;
  row.for_each_piece(chunk, mask, [&]<int N>(Packed<uint8_t, N>& flags, int first, Index, int shown) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // Fused with the subtraction of the maximum, the product would not cancel it.
      const float score = __fmul_rn(x[first + i], p.scale);
      scores[first + i] = i < shown && !is_set(flags, i) ? score : -float_of(kInfinityBits);
    }
  });
  return scores;
}

template <int N>
__device__ float largest(const Floats<N>& scores, float max) {
#pragma unroll
  for (int i = 0; i < N; ++i) max = fmaxf(max, scores[i]);
  return max;
}

// Turns each score into exp(score - max), and returns their sum.
template <int N>
__device__ float exponentiate(Floats<N>& scores, float max) {
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += scores[i] = fast_exp(scores[i] - max);
  return sum;
}

template <class T, MaskReading kMask, class Layout>
__global__ void __launch_bounds__(Layout::kThreads, 1024 / Layout::kThreads)
    softmax(const __grid_constant__ SoftmaxParams p) {
  const TeamRow<T, Layout> row(p, p.x);
  if constexpr (Layout::kResident) {
    auto scores = load_scores<kMask>(p, row, 0);
    const float max = team_reduce<Max, Layout>(largest(scores, row.least_max()));
    const float sum = team_reduce<Sum, Layout>(exponentiate(scores, max));
    const float factor = row.normalizer(max, sum, row.is_leader());
    row.store(p.y, 0, [&](int i) { return scores[i] * factor; });
  } else {
    float own_max = row.least_max();
    float own_sum = 0.0F;
    row.for_each_visible_chunk([&](int64_t chunk) {
      auto scores = load_scores<kMask>(p, row, chunk);
      const float raised = largest(scores, own_max);
      own_sum = fmaf(own_sum, fast_exp(own_max - raised), exponentiate(scores, raised));
      own_max = raised;
    });
    const float max = team_reduce<Max, Layout>(own_max);
    const float sum = team_reduce<Sum, Layout>(own_sum * fast_exp(own_max - max));
    const float factor = row.normalizer(max, sum, row.is_leader());
    row.for_each_chunk([&](int64_t chunk) {
      const auto scores = load_scores<kMask>(p, row, chunk);
      row.store(p.y, chunk, [&](int i) { return fast_exp(scores[i] - max) * factor; });
    });
  }
}

// Clears the gradient wherever y is zero: the logarithm of a masked element sends back an infinite one.
template <class T, int N>
__device__ void clear_unused(const Packed<T, N>& y, Packed<T, N>& grad) {
  if constexpr (N == 1) {
    if (unpack(y)[0] == 0.0F) grad = {};
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(y) / 4; ++i) {
      // Any magnitude but zero carries into its sign bit, which is then spread over the element.
      constexpr uint32_t kMagnitudes = sizeof(T) == 2 ? 0x7FFF7FFFU : 0x7FFFFFFFU;
      uint32_t used = (y.words[i] & kMagnitudes) + kMagnitudes;
      asm("prmt.b32 %0, %0, 0, %1;" : "+r"(used) : "n"(sizeof(T) == 2 ? 0xBB99 : 0xBBBB));
      grad.words[i] &= used;
    }
  }
}

// grad_x = scale * y * (grad_y - sum(y * grad_y)).
template <class T, class Layout>
__global__ void __launch_bounds__(Layout::kThreads, 1024 / Layout::kThreads)
    softmax_backward(const __grid_constant__ SoftmaxParams p) {
  using Index = Layout::Index;
  const TeamRow<T, Layout> row(p, p.y);
  Held<T, Layout> y;
  Held<T, Layout> grad;
  float along_y = 0.0F;
  const auto load_chunk = [&](Index chunk) {
    y = row.load(p.y, chunk);
    grad = row.load(p.grad_y, chunk);
#pragma unroll
    for (int i = 0; i < Layout::kRuns; ++i) clear_unused(y.runs[i], grad.runs[i]);
#pragma unroll
    for (int i = 0; i < 2; ++i) clear_unused(y.ends[i], grad.ends[i]);
  };
  row.for_each_visible_chunk([&](Index chunk) {
    load_chunk(chunk);
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) along_y = fmaf(y[i], grad[i], along_y);
  });
  along_y = team_reduce<Sum, Layout>(along_y);
  if (row.is_leader()) row.record_offset_term(along_y);
  row.for_each_chunk([&](Index chunk) {
    if constexpr (Layout::kResident) {
      const bool all_lost = along_y != along_y;
      y.forget_values(all_lost);
      grad.forget_values(all_lost);
    } else {
      load_chunk(chunk);
    }
    row.store(p.grad_x, chunk, [&](int i) { return y[i] * ((grad[i] - along_y) * p.scale); });
  });
}

}  // namespace ng

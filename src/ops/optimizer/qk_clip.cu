// QK clip, for all layers of a model at once.
//
// Algorithm: kClipSlices blocks share each head's rows, and leave at once unless that head is clipped.
// Traffic: the rows of the clipped heads are read and written.
#include "ops/optimizer/qk_clip_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

template <class T>
__device__ void shrink_rows(const ClippedPart& part, int head, float factor) {
  constexpr int kInFlight = 4;
  for (int row = blockIdx.x % kClipSlices; row < part.head_size; row += kClipSlices) {
    const int64_t start = part.start_of(head, row);
    for (int64_t first = threadIdx.x; first < part.cols; first += kInFlight * kClipThreads) {
      float values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t col = first + i * kClipThreads;
        if (col < part.cols) values[i] = load_one<T>(part.data, start + col * part.col_stride);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t col = first + i * kClipThreads;
        if (col < part.cols) store_one<T>(part.data, start + col * part.col_stride, values[i] * factor);
      }
    }
  }
}

__global__ void __launch_bounds__(kClipThreads) qk_clip(const __grid_constant__ QkClipParams p) {
  const ClippedPart& part = p.parts[blockIdx.x / kClipSlices / p.most_heads];
  const int head = blockIdx.x / kClipSlices % p.most_heads;
  if (head >= part.heads) return;
  const float factor = part.factor(head, p.threshold);
  if (factor == 1.0F) return;
  if (part.dtype == DType::kFloat32) shrink_rows<float>(part, head, factor);
  if (part.dtype == DType::kFloat16) shrink_rows<f16>(part, head, factor);
  if (part.dtype == DType::kBFloat16) shrink_rows<bf16>(part, head, factor);
}

__global__ void __launch_bounds__(kClipThreads)
    raise_max_logit(const __grid_constant__ RaiseMaxLogitParams p) {
  const int64_t head = int64_t{blockIdx.x} * kClipThreads + threadIdx.x;
  if (head < p.heads) p.running[head] = fmaxf(p.running[head], p.latest[head]);
}

}  // namespace ng

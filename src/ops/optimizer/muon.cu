// What Newton-Schulz needs between its products, for all matrices of one shape at once.
//
// Traffic: normalizing reads and writes each BF16 element. The polynomial also reads an FP32 one.
#include "ops/optimizer/muon_params.h"
#include "runtime/cuda/vectors.cuh"

namespace ng {

struct StackPlace {
  int64_t matrix;
  int64_t within;  // The thread's first element, in its matrix
  int64_t index;   // and in the stack.

  __device__ explicit StackPlace(const MatrixStack& stack)
      : matrix(blockIdx.x / static_cast<uint32_t>(stack.chunks_each())),
        index(int64_t{blockIdx.x} * kMuonChunk + threadIdx.x * kMuonRun) {
    within = index - matrix * stack.pitch();
  }
};

__global__ void __launch_bounds__(kMuonThreads)
    normalize_matrices(const __grid_constant__ NormalizeParams p) {
  const StackPlace at(p.stack);
  if (at.within >= p.stack.size) return;
  Floats<kMuonRun> x = unpack(load<bf16, kMuonRun>(p.stack.data, at.index));
  const float factor = p.factor(at.matrix);
#pragma unroll
  for (int i = 0; i < kMuonRun; ++i) x[i] *= factor;
  store_global(p.stack.data, at.index, pack<bf16>(x));
}

__global__ void __launch_bounds__(kMuonThreads) gram_polynomial(const __grid_constant__ PolynomialParams p) {
  const StackPlace at(p.stack);
  if (at.within >= p.stack.size) return;
  Floats<kMuonRun> x = unpack(load<bf16, kMuonRun>(p.stack.data, at.index));
  const Floats<kMuonRun> square = unpack(load<float, kMuonRun>(p.squares, at.index));
  auto past_diagonal = static_cast<int>(at.within % (p.side + 1));
#pragma unroll
  for (int i = 0; i < kMuonRun; ++i) {
    x[i] = p.value(x[i], square[i], past_diagonal == 0);
    past_diagonal = past_diagonal == p.side ? 0 : past_diagonal + 1;
  }
  store_global(p.stack.data, at.index, pack<bf16>(x));
}

}  // namespace ng

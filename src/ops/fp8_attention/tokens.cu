// The producer of a tensor's heads, a token to a row, and the flags of the rows that are real.
#include "ops/fp8_attention/tokens_params.h"
#include "ops/quantize/tile.cuh"

namespace ng {

template <class T, bool kMasked, int V>
struct Tokens {
  using Params = TokensParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  struct Loaded {
    Packed<T, V> elements;
    bool real;
  };

  const Params& p;
  int64_t col;
  int64_t col_offset = p.col_offset(col);
  float factor = sizeof(T) == 1 ? *p.factor : 1.0F;

  __device__ Loaded fetch(int64_t row) const {
    return {load<T, V>(p.heads.first.data, p.row_offset(row) + col_offset),
            !kMasked || p.real_rows[row] != 0};
  }

  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const {
    y[0] = unpack(loaded.real ? loaded.elements : Packed<T, V>{});
#pragma unroll
    for (int i = 0; i < V; ++i) y[0][i] *= factor;
  }
};

__global__ void __launch_bounds__(kSpanThreads) mark_real_rows(const __grid_constant__ RealRowsParams p) {
  const int64_t index = int64_t{blockIdx.x} * kSpanThreads + threadIdx.x;
  if (index < p.count) p.mark(index);
}

}  // namespace ng

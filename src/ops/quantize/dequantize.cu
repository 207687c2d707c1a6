// The producer of an FP8 matrix's values.
#include "ops/quantize/dequantize_params.h"
#include "ops/quantize/tile.cuh"

namespace ng {

template <class Fp8, int V>
struct Dequantized {
  using Params = DequantizeParams;
  using Loaded = Packed<Fp8, V>;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  const Params& p;
  int64_t col;
  float scale_inv = *p.scale_inv;

  __device__ Loaded fetch(int64_t row) const { return load<Fp8, V>(p.codes, row, col); }

  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const {
    y[0] = unpack(loaded);
#pragma unroll
    for (int i = 0; i < V; ++i) y[0][i] *= scale_inv;
  }
};

}  // namespace ng

// The producer of a matrix times a constant, plus another.
#include "ops/quantize/tile.cuh"
#include "ops/scale/scale_params.h"

namespace ng {

template <class T, int V>
struct Scaled {
  using Params = ScaledParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  struct Loaded {
    Packed<T, V> x;
  };

  const Params& p;
  int64_t col;

  __device__ Loaded fetch(int64_t row) const { return {load<T, V>(p.x, row, col)}; }

  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const {
    y[0] = unpack(loaded.x);
#pragma unroll
    for (int i = 0; i < V; ++i) y[0][i] = fmaf(y[0][i], p.factor, p.addend);
  }
};

}  // namespace ng

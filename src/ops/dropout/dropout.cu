// The producer of residual + drop_path(dropout(x + bias)).
#include "ops/dropout/dropout_params.h"
#include "ops/quantize/tile.cuh"

namespace ng {

template <class T, class Bias, bool kDropout, bool kDropPath, class Residual, int V>
struct BiasDropoutAdd {
  using Params = DropoutParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;
  static_assert(V == 1 || V == kDrawsPerCall);

  struct Loaded {
    Packed<T, V> x;
    Packed<Residual, V> residual;
  };

  const Params& p;
  int64_t col;
  Floats<V> bias;

  __device__ BiasDropoutAdd(const Params& params, int64_t first_col) : p(params), col(first_col) {
    if constexpr (kPresent<Bias>) bias = unpack(load<Bias, V>(p.bias, 0, col));
  }

  __device__ Loaded fetch(int64_t row) const {
    Loaded loaded{load<T, V>(p.x, row, col)};
    if constexpr (kPresent<Residual>) loaded.residual = load<Residual, V>(p.residual, row, col);
    return loaded;
  }

  __device__ void produce(const Loaded& loaded, int64_t row, Floats<V>* out) const {
    Floats<V>& y = out[0] = unpack(loaded.x);
    if constexpr (kPresent<Bias>) y += bias;
    if constexpr (kDropout) {
      const RandomBits draws = draws_at(p, row, col);
#pragma unroll
      for (int i = 0; i < kDrawsPerCall; ++i) {
        if (V > 1 || i == col % kDrawsPerCall) y[i % V] = drop(p.rate, draws.half(i), y[i % V]);
      }
    }
    if constexpr (kDropPath) {
      const uint32_t draw = path_draw_at(p, row);
#pragma unroll
      for (int i = 0; i < V; ++i) y[i] = drop(p.path_rate, draw, y[i]);
    }
    if constexpr (kPresent<Residual>) y += unpack(loaded.residual);
  }
};

}  // namespace ng

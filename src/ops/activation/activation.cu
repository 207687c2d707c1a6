// The producer of an activation, or of its input's gradient. A gated gradient yields both halves from one
// read.
#include "ops/activation/activation_params.h"
#include "ops/quantize/tile.cuh"

namespace ng {

template <class T, Curve kCurve, bool kGated, bool kBackward, int V>
struct Activation {
  using Params = ActivationParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = kGated && kBackward ? 2 : 1;

  // a, then b if gated, then the gradient if backward.
  struct Loaded {
    Packed<T, V> runs[1 + kGated + kBackward];
  };

  const Params& p;
  int64_t col;

  __device__ Loaded fetch(int64_t row) const {
    Loaded loaded{load<T, V>(p.x, row, col)};
    if constexpr (kGated) loaded.runs[1] = load<T, V>(p.x, row, p.cols + col);
    if constexpr (kBackward) loaded.runs[1 + kGated] = load<T, V>(p.grad_y, row, col);
    return loaded;
  }

  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const {
    const Floats<V> a = unpack(loaded.runs[0]);
    const Floats<V> b = unpack(loaded.runs[kGated]);
    const Floats<V> grad_y = unpack(loaded.runs[kGated + kBackward]);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const Slope f = curve_at<kCurve>(p, a[i]);
      const Slope g = kGated ? gate_at<kCurve>(p, b[i]) : Slope{1.0F, 0.0F};
      y[0][i] = kBackward ? grad_y[i] * f.derivative * g.value : f.value * g.value;
      if constexpr (kHalves == 2) y[1][i] = grad_y[i] * f.value * g.derivative;
    }
  }
};

}  // namespace ng

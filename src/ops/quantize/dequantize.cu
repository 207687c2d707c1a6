// The producer of a quantized matrix's values.
#include "ops/quantize/dequantize_params.h"
#include "ops/quantize/tile.cuh"

namespace ng {

template <class Code, Blocks kBlocks, int V>
struct Dequantized {
  using Params = DequantizeParams;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;
  static constexpr int kPerByte = codes_per_byte(kBlocks);
  static constexpr int kBytes = ceil_div(V, kPerByte);

  struct Loaded {
    Packed<Code, kBytes> codes;
    float scale;
  };

  const Params& p;
  int64_t col;
  float factor = p.factor.value();

  __device__ Loaded fetch(int64_t row) const {
    return {load<Code, kBytes>(p.codes, row, col / kPerByte), p.block_scale<kBlocks>(row, col)};
  }

  __device__ Floats<V> decode(const Packed<Code, kBytes>& codes) const {
    if constexpr (kPerByte == 1) {
      return unpack(codes);
    } else if constexpr (V == 1) {
      return {e2m1_value(codes.element >> col % 2 * 4)};
    } else {
      Floats<V> values;
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = e2m1_value(codes.words[0] >> 4 * i);
      return values;
    }
  }

  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const {
    y[0] = decode(loaded.codes);
#pragma unroll
    for (int i = 0; i < V; ++i) y[0][i] = y[0][i] * loaded.scale * factor;
  }
};

}  // namespace ng

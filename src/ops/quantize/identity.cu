// The producer of a matrix that lies in memory.
#include "ops/quantize/tile.cuh"

namespace ng {

template <class T, int V>
struct Identity {
  using Params = MatrixRef;
  using Loaded = Packed<T, V>;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  const Params& x;
  int64_t col;

  __device__ Loaded fetch(int64_t row) const { return load<T, V>(x, row, col); }
  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const { y[0] = unpack(loaded); }
};

}  // namespace ng

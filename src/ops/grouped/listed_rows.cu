// The producer of the rows of matrices that lie apart.
#include "ops/grouped/groups_params.h"
#include "ops/quantize/tile.cuh"

namespace ng {

template <class T, int V>
struct ListedRows {
  using Params = ListedRowsParams;
  using Loaded = Packed<T, V>;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  const Params& p;
  int64_t col;

  __device__ Loaded fetch(int row) const {
    return load<T, V>(p.list.data[p.rows.quotient(row)], p.rows.remainder(row) * p.stride + col);
  }
  __device__ void produce(const Loaded& loaded, int64_t, Floats<V>* y) const { y[0] = unpack(loaded); }
};

}  // namespace ng

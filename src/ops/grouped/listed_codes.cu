// The producer of the values of quantized matrices that lie apart.
#include "ops/grouped/listed_codes_params.h"
#include "ops/quantize/dequantize.cu"

namespace ng {

template <class Code, Blocks kBlocks, int V>
struct ListedCodes {
  using Params = ListedCodesParams;
  using One = Dequantized<Code, kBlocks, V>;
  static constexpr int kWidth = V;
  static constexpr int kHalves = 1;

  struct Loaded {
    typename One::Loaded codes;
    float factor;
  };

  const Params& p;
  int64_t col;

  __device__ Loaded fetch(int row) const {
    const DequantizeParams matrix = p.of(p.rows.quotient(row));
    const One one{matrix, col};
    return {one.fetch(p.rows.remainder(row)), one.factor};
  }
  __device__ void produce(const Loaded& loaded, int64_t row, Floats<V>* y) const {
    One{p.common, col, loaded.factor}.produce(loaded.codes, row, y);
  }
};

}  // namespace ng

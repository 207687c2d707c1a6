// A producer whose inputs come from other producers, and not from memory.
//
// Fed<T, A, Fed<T, B, Finished<Op>>> hands the runs of A and B, rounded to T, to Op::produce(). Op::fetch()
// is never called, so Op's parameters need not point to its inputs.
#include "ops/activation/activation.cu"
#include "ops/dropout/dropout.cu"
#include "ops/norm/norm.cu"
#include "ops/quantize/dequantize.cu"
#include "ops/quantize/identity.cu"
#include "ops/scale/scale.cu"

namespace ng {

template <class Op, int V>
struct Finished {
  using Params = typename Op::Params;
  struct Loaded {};
  static constexpr int kHalves = Op::kHalves;

  Op op;

  __device__ Finished(const Params& p, int64_t col) : op{p, col} {}
  __device__ Loaded fetch(int64_t) const { return {}; }

  template <class... Runs>
  __device__ void produce(const Loaded&, int64_t row, Floats<V>* y, const Runs&... runs) const {
    op.produce(typename Op::Loaded{runs...}, row, y);
  }
};

template <class T, class Input, class Next, int V>
struct Fed {
  // The host lays these members end to end.
  struct Params {
    int64_t first_col;
    typename Input::Params input;
    typename Next::Params next;
  };
  static_assert(alignof(typename Input::Params) == 8 && alignof(typename Next::Params) == 8);
  static_assert(Input::kHalves == 1);

  struct Loaded {
    typename Input::Loaded input;
    [[no_unique_address]] typename Next::Loaded next;
  };
  static constexpr int kWidth = V;
  static constexpr int kHalves = Next::kHalves;

  Input input;
  Next next;

  __device__ Fed(const Params& p, int64_t col) : input{p.input, p.first_col + col}, next{p.next, col} {}
  __device__ Loaded fetch(int64_t row) const { return {input.fetch(row), next.fetch(row)}; }

  template <class... Runs>
  __device__ void produce(const Loaded& loaded, int64_t row, Floats<V>* y, const Runs&... runs) const {
    Floats<V> values;
    input.produce(loaded.input, row, &values);
    next.produce(loaded.next, row, y, runs..., pack<T>(values));
  }
};

}  // namespace ng

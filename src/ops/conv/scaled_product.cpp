#include "ops/conv/scaled_product.h"

#include "ops/conv/operands.h"
#include "ops/conv/scaled_product_params.h"

namespace ng::ops {

Tensor scaled_product(Program& program, const Tensor& a, const Tensor& b) {
  Tensor peaks = program.zeros(DType::kFloat32, {a.size(0), a.size(1)});
  Arguments<ScaledProductParams> args;
  bind(args, args->a, a);
  bind(args, args->b, b);
  args.bind(args->peaks, peaks);
  args->channels = a.size(1);
  args->length = a.size(2);
  args->rows = a.rows();
  const int64_t lanes = a.stride(2) == 1 ? 32 : 1;
  const int64_t threads = args->rows * ceil_div(args->length, lanes * kScaledProductSamples) * lanes;
  for (const bool writes : {false, true}) {
    program.launch({"ops/conv/scaled_product.cu", format("ng::scaled_product<{}, {}>", lanes, writes),
                    ceil_div(threads, kScaledProductThreads), kScaledProductThreads},
                   {args});
  }
  return peaks;
}

}  // namespace ng::ops

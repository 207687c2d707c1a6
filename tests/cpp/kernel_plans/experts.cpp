// The copies for all groups at once, and the values of quantized matrices that lie apart.
#include <array>

#include "ops/grouped/listed_codes.h"
#include "ops/grouped/moves.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

void plan(Program& program) {
  const Groups groups = even_groups("compile_kernels", 2, 16);
  for (const int64_t cols : {3, 64}) {
    const Tensor x = program.temporary(kBFloat16, {32, cols});
    regroup(program, x, groups, program.temporary(kBFloat16, x.shape), groups);
    stack(program, std::array{x, x}, program.temporary(kBFloat16, {2, 32, cols}));
  }
  for (const Scaling scaling : {Scaling::kCurrent, Scaling::kNvfp4}) {
    const Operand codes = quantize(program, identity(program, program.temporary(kBFloat16, {16, 64})),
                                   {.scaling = scaling}, {.rowwise = true})
                              .rowwise;
    materialize(program, dequantize_listed(program, std::array{codes, codes}, 64, kBFloat16));
  }
}

const KernelPlans kPlans("experts", plan);

}  // namespace
}  // namespace ng

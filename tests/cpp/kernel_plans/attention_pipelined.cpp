// Hopper's own passes, for both head sizes, and RoPE's gradient on the sums that they leave.
#include "ops/attention/attention.h"
#include "ops/quantize/operand.h"
#include "ops/rope/rope.h"
#include "plans.h"

namespace ng {
namespace {

void plan(Program& program) {
  if (program.target().architecture != 90) return;
  for (const auto& [dtype, size] : {std::pair{DType::kBFloat16, 128}, std::pair{DType::kFloat16, 64}}) {
    const int64_t batch = program.target().multiprocessors;
    const Tensor heads = program.temporary(dtype, {batch, 2048, 1, size});
    const Tensor statistics = program.temporary(DType::kFloat32, {batch, 1, 2048});
    ops::attention(program, "compile_kernels", {heads, heads, heads}, {heads, statistics});
    ops::attention_backward(program, "compile_kernels", {heads, heads, heads}, {heads, statistics}, heads,
                            {heads, heads, heads});

    ops::QuerySums sums;
    ops::attention_backward(program, "compile_kernels", {heads, heads, heads}, {heads, statistics}, heads,
                            {.query = heads, .key = heads, .value = heads, .query_sums = &sums});
    const ops::Rope rope{.query_angles = program.temporary(DType::kFloat32, {2048, size})};
    ops::quantize(program, sums.feed(ops::rotate_backward(program, "compile_kernels", rope, heads), false),
                  {.scaling = size == 64 ? ops::Scaling::kCurrent : ops::Scaling::kBlock}, {.rowwise = true});
  }
}

const KernelPlans kPlans("attention_pipelined", plan);

}  // namespace
}  // namespace ng

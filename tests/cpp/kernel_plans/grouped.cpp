// The grouped writers, and each way in which a grouped product keeps its sums and reads its operands.
#include <array>

#include "ops/grouped/grouped_gemm.h"
#include "ops/grouped/grouped_quantize.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kSize = 256;

PerGroup apart(Program& program, DType dtype, const Dims& shape) {
  return {{program.temporary(dtype, shape), program.temporary(dtype, shape)}};
}

void plan(Program& program) {
  const Groups groups = ragged_groups(program, kOp, "counts", std::array<int64_t, 2>{56, 200}, kSize);
  const Usage both{.rowwise = true, .columnwise = true};
  const auto rows = [&](DType dtype, const Quantizer& quantizer, const Usage& usage) {
    return grouped_quantize(program, identity(program, program.temporary(dtype, {kSize, kSize})), groups,
                            quantizer, usage);
  };
  const auto weights = [&](DType dtype, const Quantizer& quantizer) {
    return grouped_quantize(program, apart(program, dtype, {kSize, kSize}), dtype, quantizer, both);
  };
  const auto out = [&](DType dtype) { return program.temporary(dtype, {kSize, kSize}); };

  Usage with_sums = both;
  with_sums.column_sums = program.temporary(kBFloat16, {2, kSize});
  const Quantizer delayed{.scaling = Scaling::kDelayed, .scale = program.temporary(kFloat32, {2})};
  const GroupedTensor codes =
      rows(kBFloat16, {.scaling = Scaling::kDelayed, .format = kE5M2, .scale = delayed.scale}, with_sums);
  grouped_gemm(program, kOp, codes.rowwise(), weights(kBFloat16, delayed).rowwise(), out(kBFloat16));

  const GroupedTensor runs = rows(kBFloat16, {.scaling = Scaling::kBlock}, both);
  grouped_gemm_over_rows(program, kOp, runs.columnwise(), runs.columnwise(),
                         apart(program, kFloat32, {kSize, kSize}), {.accumulate = true});
  rows(kBFloat16, {.scaling = Scaling::kNvfp4, .hadamard = true}, {.columnwise = true});
  grouped_gemm(program, kOp, rows(kFloat16, {}, both).rowwise(), weights(kFloat16, {}).columnwise(),
               out(kFloat16));
  const GroupedOperand wide = rows(kFloat32, {}, both).columnwise();
  grouped_gemm_over_rows(program, kOp, wide, wide,
                         {.stacked = program.temporary(kFloat32, {2, kSize, kSize})});

  if (program.target().architecture != 90) return;  // The rest differ from those above only on Hopper.
  const auto temporary = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  const auto blank_weights = [&](const Quantizer& quantizer) {
    return lay_out(temporary, quantizer, even_groups(kOp, 2, kSize), kSize, both).rowwise();
  };
  grouped_gemm(program, kOp, codes.rowwise(), blank_weights(delayed), out(kBFloat16),
               {.fast_accumulation = true});
  grouped_gemm(program, kOp, runs.rowwise(), blank_weights({.scaling = Scaling::kBlock, .square = true}),
               out(kBFloat16));
  const GroupedOperand half = rows(kBFloat16, {}, both).columnwise();
  grouped_gemm_over_rows(program, kOp, half, half, apart(program, kBFloat16, {kSize, kSize}));
}

const KernelPlans kPlans("grouped", plan);

}  // namespace
}  // namespace ng

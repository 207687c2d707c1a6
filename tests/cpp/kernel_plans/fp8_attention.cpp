// FP8 attention: Hopper's kernels, and elsewhere the codes that are widened.
#include "ops/fp8_attention/fp8_attention.h"

#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";

void plan_step(Program& program, int64_t key_size, int64_t value_size, DType grad_format,
               bool quantizes_out) {
  const Tensor scalar = program.temporary(kFloat32, {1});
  const auto codes = [&](DType format, int64_t size) {
    return Fp8Heads{.codes = program.temporary(format, {2, 100, 2, size}), .scale_inv = scalar};
  };
  const auto values = [&](int64_t size) { return program.temporary(kBFloat16, {2, 100, 2, size}); };
  const Quantizer delayed{.scaling = Scaling::kDelayed, .scale = scalar, .amax = scalar};
  Fp8Attention attention{{}, codes(kE4M3, key_size), codes(kE4M3, key_size), codes(kE4M3, value_size)};
  Fp8AttentionResults results{{values(value_size)}, program.temporary(kFloat32, {2, 2, 100})};
  if (quantizes_out) {
    attention.options.query_extents.lengths = program.temporary(kInt32, {2});
    attention.query.values = values(key_size);
    results.out = codes(kE4M3, value_size);
    results.out.quantizer = attention.query.quantizer = delayed;
  }
  fp8_attention(program, kOp, attention, results);
  if (program.target().architecture != 90) return;  // The others have no further kernel.
  results.out.quantizer = {};
  fp8_attention_backward(program, kOp, attention, results, codes(grad_format, value_size),
                         {values(key_size), values(key_size), values(value_size)});
}

void plan_fp8_attention(Program& program) {
  plan_step(program, 64, 64, kE4M3, true);
  if (program.target().architecture == 90) plan_step(program, 128, 128, kE5M2, false);
}

const KernelPlans kPlans("fp8_attention", plan_fp8_attention);

}  // namespace
}  // namespace ng

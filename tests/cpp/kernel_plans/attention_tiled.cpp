// Our own attention kernels. Heads are narrow wherever the path allows, as their width sets the time to
// compile.
#include "ops/attention/attention.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kKeys = 512;

Attention make(Program& program, DType dtype, int64_t queries, int64_t key_size, int64_t value_size) {
  return {.query = program.temporary(dtype, {2, queries, 4, key_size}),
          .key = program.temporary(dtype, {2, kKeys, 2, key_size}),
          .value = program.temporary(dtype, {2, kKeys, 2, value_size}),
          .backend = AttentionBackend::kTiled};
}

AttentionResults results_of(Program& program, const Attention& problem) {
  const Tensor& query = problem.query;
  return {program.temporary(query.dtype, query.shape.with_last(problem.value.cols())),
          program.temporary(kFloat32, {query.size(0), query.size(2), query.size(1)})};
}

void plan_forward(Program& program, const Attention& problem) {
  attention(program, kOp, problem, results_of(program, problem));
}

void plan_backward(Program& program, const Attention& problem) {
  const auto like = [&](const Tensor& tensor) { return program.temporary(tensor.dtype, tensor.shape); };
  const AttentionResults results = results_of(program, problem);
  attention_backward(program, kOp, problem, results, like(results.out),
                     {like(problem.query), like(problem.key), like(problem.value), like(problem.bias)});
}

void plan_tiled_attention(Program& program) {
  plan_forward(program, make(program, kBFloat16, kKeys, 128, 128));

  Attention every_option = make(program, kFloat32, kKeys, 32, 32);
  every_option.key_extents.padding = program.temporary(kUInt8, {2, kKeys});
  every_option.hidden = program.temporary(kUInt8, {1, 1, kKeys, kKeys});
  every_option.bias = program.temporary(kBFloat16, {1, 4, kKeys, kKeys});
  every_option.dropout = 0.1F;
  every_option.random_state = program.temporary(kInt64, {2});
  plan_forward(program, every_option);
  plan_backward(program, every_option);

  // Unaligned, in slices, and with a kernel each for keys and values.
  Attention wide = make(program, kFloat16, kKeys, 259, 5);
  wide.bias = program.temporary(kFloat32, {2, 1, 1, kKeys});
  plan_backward(program, wide);

  Attention decoding = make(program, kFloat16, 1, 64, 264);
  decoding.page_table = program.temporary(kInt32, {2, 1});
  decoding.key_extents.lengths = program.temporary(kInt32, {2});
  plan_forward(program, decoding);
}

const KernelPlans kPlans("attention_tiled", plan_tiled_attention);

}  // namespace
}  // namespace ng

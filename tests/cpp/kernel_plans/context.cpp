#include "ops/context/parts.h"
#include "ops/context/totals.h"
#include "plans.h"

namespace ng {
namespace {

void plan_shares(Program& program, DType dtype, int64_t head_size) {
  const Tensor heads = ops::join_shares(program, program.temporary(dtype, {2, 1, 50, 3, head_size}), {});
  ops::accumulate(program, heads, ops::empty_total(program, heads.shape));
}

void plan_context(Program& program) {
  plan_shares(program, DType::kBFloat16, 64);
  plan_shares(program, DType::kFloat32, 7);
  const Tensor heads = program.temporary(DType::kBFloat16, {2, 100, 4, 64});
  const ops::Extents extents{.cumulative = program.temporary(DType::kInt32, {3})};
  ops::with_own_extents(program, {.query = heads, .key = heads, .value = heads, .query_extents = extents}, 2,
                        1);
  const ops::Extents masked{.padding = program.temporary(DType::kUInt8, {2, 200})};
  const ops::Attention padded{
      .query = heads, .key = heads, .value = heads, .query_extents = masked, .key_extents = masked};
  ops::place_part(program, padded, ops::parts_between(padded, 2, 1, 1).front(), heads, heads, {0, 100}, true);
  ops::start_softmax(program, program.temporary(DType::kFloat32, {2, 4, 100}));
  ops::fork_random_state(program, program.temporary(DType::kInt64, {2}), 1);
}

const KernelPlans kPlans("context", plan_context);

}  // namespace
}  // namespace ng

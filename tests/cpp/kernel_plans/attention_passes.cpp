// The passes that attention runs around its back end.
#include "ops/attention/merge.h"
#include "ops/attention/per_head.h"
#include "ops/attention/spans.h"
#include "ops/attention/swamped_rows.h"
#include "plans.h"

namespace ng {
namespace {

void plan_passes(Program& program, DType dtype, int64_t head_size) {
  const Tensor heads = program.temporary(dtype, {2, 100, 4, head_size});
  const Tensor per_head = ops::default_alibi_slopes(program, 4);
  const ops::Extents extents{.padding = program.temporary(DType::kUInt8, {2, 100})};
  ops::AttentionPass pass{{.query = heads, .key = heads, .value = heads, .query_extents = extents}, heads};
  ops::find_spans(program, pass);
  ops::clear_padding(program, pass);
  pass.log_sum_exp = program.temporary(DType::kFloat32, {2, 4, 100});
  ops::clear_swamped_rows(program, pass);
  ops::merge_attention(
      program, "merge", {heads, pass.log_sum_exp}, extents.padding,
      {program.temporary(DType::kFloat32, heads.shape), program.temporary(DType::kFloat32, {2, 4, 100})});

  Arguments<AttentionParams> args;
  *args = {.sequences = 2, .query_heads = 4, .queries = {.rows = 100}};
  ops::reduce_max_logit(program, args, per_head);
  pass.gradients.sink_logits = per_head;
  ops::reduce_sink_gradient(program, pass, args);
}

void plan_attention_passes(Program& program) {
  plan_passes(program, DType::kBFloat16, 64);
  plan_passes(program, DType::kFloat32, 7);
}

const KernelPlans kPlans("attention_passes", plan_attention_passes);

}  // namespace
}  // namespace ng

// The passes that attention runs around its back end.
#include "ops/attention/per_head.h"
#include "ops/attention/spans.h"
#include "plans.h"

namespace ng {
namespace {

void plan_padding(Program& program, int64_t head_size) {
  const Tensor heads = program.temporary(DType::kBFloat16, {2, 100, 4, head_size});
  const ops::Extents extents{.padding = program.temporary(DType::kUInt8, {2, 100})};
  ops::AttentionPass pass{{.query = heads, .key = heads, .value = heads, .query_extents = extents}, heads};
  ops::find_spans(program, pass);
  ops::clear_padding(program, pass);
}

void plan_attention_passes(Program& program) {
  plan_padding(program, 64);
  plan_padding(program, 7);

  const Tensor per_head = ops::default_alibi_slopes(program, 4);
  Arguments<AttentionParams> args;
  *args = {.sequences = 2, .query_heads = 4, .queries = {.rows = 100}, .out = {{.dtype = DType::kFloat16}}};
  ops::reduce_max_logit(program, args, per_head);
  ops::reduce_sink_gradient(program, args, per_head);
}

const KernelPlans kPlans("attention_passes", plan_attention_passes);

}  // namespace
}  // namespace ng

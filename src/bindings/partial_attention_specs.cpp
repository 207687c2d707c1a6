#include "bindings/attention_specs.h"
#include "layers/partial_attention.h"

namespace ng::bindings {
namespace {

ops::Attention read_part(const Spec& spec) {
  ops::Attention part = read_attention(spec["attention"]).attention;
  part.query = spec.tensor("query");
  part.key = spec.tensor("key");
  part.value = spec.tensor("value");
  part.diagonal_shifts = spec.tensor("diagonal_shifts");
  part.is_part = true;
  return part;
}

ops::AttentionResults read_total(const Spec& spec) {
  return {spec.tensor("out"), spec.tensor("log_sum_exp")};
}

void plan_forward_part(layers::Pass& pass, const Spec& spec) {
  layers::plan_partial_attention(pass, read_part(spec["part"]), spec.tensor("skipped"), read_total(spec));
}

void plan_gradients(layers::Pass& pass, const Spec& spec) {
  layers::plan_partial_attention_gradients(pass, read_part(spec["part"]), read_total(spec),
                                           spec.tensor("grad_out"));
}

const PassKind kPartialAttention("PartialAttentionPass", plan_forward_part);
const PassKind kPartialGradients("PartialAttentionGradientsPass", plan_gradients);

}  // namespace
}  // namespace ng::bindings

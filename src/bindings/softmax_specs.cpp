#include "bindings/spec.h"
#include "layers/softmax_pass.h"

namespace ng::bindings {
namespace {

ops::Causality read_causality(const Spec& spec) {
  if (!spec.has("causal")) return ops::Causality::kNone;
  return spec.text("causal") == "top_left" ? ops::Causality::kTopLeft : ops::Causality::kBottomRight;
}

void plan_softmax(layers::Pass& pass, const Spec& spec) {
  layers::plan_softmax(
      pass, {spec.number("scale"), read_causality(spec), spec.tensor("mask"), spec.tensor("offsets")},
      spec.tensor("x"));
}

const PassKind kSoftmax("SoftmaxPass", plan_softmax);

}  // namespace
}  // namespace ng::bindings

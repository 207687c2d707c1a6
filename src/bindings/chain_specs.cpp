#include "bindings/linear_specs.h"
#include "bindings/parallel_specs.h"
#include "bindings/specs.h"
#include "layers/chain.h"

namespace ng::bindings {
namespace {

layers::NormStage read_norm_stage(const Spec& spec) {
  ops::Norm norm = read_norm(spec["norm"]);
  norm.sm_margin = static_cast<int>(spec.integer("forward_sm_margin"));
  return {norm, static_cast<int>(spec.integer("backward_sm_margin"))};
}

layers::Stage read_stage(const Spec& stage) {
  using namespace layers;
  const std::string op = stage.text("op");
  const Spec spec = stage["options"];
  const std::string kind = stage.text("of");
  if (kind == "Linear") return {op, read_linear(spec)};
  if (kind == "Normalize") return {op, read_norm_stage(spec)};
  if (kind == "L2Normalize") return {op, L2NormStage{spec.number("epsilon")}};
  if (kind == "AddBias") return {op, BiasStage{spec.tensor("bias")}};
  if (kind == "Activate")
    return {op, ActivationStage{read_activation(op, spec["activation"]), spec.flag("keeps_codes")}};
  if (kind == "Scale") return {op, ScaleStage{spec.number("factor")}};
  if (kind == "Dropout") return {op, ops::Dropout{spec.number("probability"), spec.tensor("random_state")}};
  if (kind == "Reshape") {
    const std::vector<int64_t> shape = spec.integers("shape");
    return {op, ReshapeStage{{shape.begin(), shape.end()}}};
  }
  if (kind == "Quantize") {
    return {op, QuantizeStage{read_quantizer(spec["forward"]), read_quantizer(spec["backward"]),
                              optional_state(spec), spec.tensor("random_state")}};
  }
  if (kind == "Communicate") {
    const auto collective =
        spec.choice<ops::Collective>("collective", {"all_gather", "reduce_scatter", "sum"});
    return {op, CollectiveStage{collective, optional_ranks(spec)}};
  }
  if (kind == "Add") return {op, AddStage{spec.tensor("addend")}};
  ensure(kind == "Output", "a stage is of a known kind");
  return {op, OutputStage{spec.flag("hollow")}};
}

void plan_chain(layers::Pass& pass, const Spec& spec) {
  layers::plan_chain(pass, read_precision(spec), spec.tensor("x"), spec.each("stages", read_stage));
}

void plan_norm(layers::Pass& pass, const Spec& spec) {
  layers::plan_chain(pass, {.dtype = spec.dtype("dtype"), .converts = spec.has("dtype")}, spec.tensor("x"),
                     {{pass.op, read_norm_stage(spec)}});
}

const PassKind kChain("ChainPass", plan_chain);
const PassKind kNorm("NormPass", plan_norm);

}  // namespace
}  // namespace ng::bindings

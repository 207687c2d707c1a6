#include "bindings/specs.h"

#include "bindings/parallel_specs.h"
#include "bindings/tensor_specs.h"

namespace ng::bindings {
namespace {

ops::ScaleState read_state(const Spec& spec) { return {spec.tensor("scale"), spec.tensor("amax_history")}; }

std::vector<ops::Ranks> read_sharers(const Spec& dropout) {
  std::vector<ops::Ranks> sharers;
  if (!dropout.has_added("context")) return sharers;
  for (const char* level : {"heads", "keys"}) {
    if (ops::Ranks ranks = optional_ranks(dropout["context"], level)) sharers.push_back(std::move(ranks));
  }
  return sharers;
}

layers::LinearBackwardArguments read_linear_backward(const Spec& spec) {
  return {optional_state(spec), spec.tensors("accumulators"), spec.flag("overwrite"),
          spec.tensor("random_state"), spec.tensors("logs")};
}

void plan_scale_update(layers::Pass& pass, const Spec& spec) {
  ops::update_scales(pass.program, pass.op,
                     {spec.dtype("format"), spec.number("margin"), spec.flag("most_recent")},
                     spec.each("states", read_state));
}

const PassKind kScaleUpdate("ScaleUpdatePass", plan_scale_update);

}  // namespace

ops::ScaleState optional_state(const Spec& owner) {
  return owner.has("state") ? read_state(owner["state"]) : ops::ScaleState{};
}

ops::Norm read_norm(const Spec& spec) {
  return {spec.flag("rms"),       spec.tensor("gamma"),       spec.tensor("beta"),
          spec.number("epsilon"), spec.flag("zero_centered"), spec.flag("rounds_factor")};
}

ops::Activation read_activation(std::string_view op, const Spec& spec) {
  auto activation = ops::Activation::named(op, spec.text("name"));
  activation.limit = spec.number("limit");
  activation.alpha = spec.number("alpha");
  return activation;
}

ops::Dropout optional_dropout(const Spec& owner) {
  if (!owner.has("dropout")) return {};
  const Spec spec = owner["dropout"];
  return {spec.number("probability"),  spec.tensor("random_state"), spec.number("path_probability"),
          spec.flag("sequence_first"), spec.tensor("starts"),       spec.integer("part"),
          spec.integer("parts"),       read_sharers(spec)};
}

ops::Quantizer read_quantizer(const Spec& spec) {
  const auto scaling =
      spec.choice<ops::Scaling>("scaling", {"none", "delayed", "current", "block", "mxfp8", "nvfp4"});
  return {.scaling = scaling,
          .format = scaling == ops::Scaling::kNvfp4 ? DType::kE4M3 : spec.dtype("format"),
          .power_of_two = spec.flag("power_of_two"),
          .amax_epsilon = spec.number("amax_epsilon"),
          .square = spec.flag("square"),
          .hadamard = spec.flag("hadamard"),
          .stochastic = spec.flag("stochastic"),
          .custom = spec.has("custom") ? custom_quantizer(spec.function("custom")) : nullptr};
}

void plan_backward(const layers::Pass& earlier, layers::Pass& pass, const Spec& spec) {
  earlier.follower(pass, {spec.tensors("gradients"), spec.each("linears", read_linear_backward),
                          spec.each("attention_states", read_state)});
  if (spec.has("update")) plan_scale_update(pass, spec["update"]);
}

}  // namespace ng::bindings

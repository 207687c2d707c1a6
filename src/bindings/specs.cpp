#include "bindings/specs.h"

#include "bindings/attention_specs.h"
#include "bindings/linear_specs.h"
#include "bindings/parallel_specs.h"
#include "bindings/tensor_specs.h"
#include "layers/block.h"
#include "layers/single_op.h"

namespace ng::bindings {
namespace {

ops::ScaleState read_state(const Spec& spec) { return {spec.tensor("scale"), spec.tensor("amax_history")}; }

layers::HyenaMixerOptions read_hyena_mixer(const Spec& spec) {
  std::vector<Tensor> state = spec.tensors("initial_state");
  state.resize(2);
  return {.projection = spec.tensor("projection_weight"),
          .filter = spec.tensor("weight"),
          .decay = spec.tensor("decay"),
          .log_rates = spec.tensor("log_rates"),
          .residues = spec.tensor("residues"),
          .skip = spec.tensor("skip"),
          .initial = {state[0], state[1]},
          .return_state = spec.flag("return_state"),
          .sequence_first = spec.flag("sequence_first"),
          .ranks = optional_ranks(spec)};
}

layers::BlockOptions read_block(const Spec& spec) {
  layers::BlockOptions block{.return_norm_output = spec.flag("return_norm_output"),
                             .gathers_norm_output = spec.flag("gathers_norm_output"),
                             .linears = spec.each("linears", read_linear),
                             .dropout = optional_dropout(spec),
                             .residual = spec.flag("residual"),
                             .residual_after_norm = spec.flag("residual_after_norm"),
                             .parallel = spec.flag("parallel"),
                             .backward_sm_margin = static_cast<int>(spec.integer("backward_sm_margin")),
                             .recompute = spec.flag("recompute")};
  if (spec.has("norm")) {
    block.norm = read_norm(spec["norm"]);
    block.norm->sm_margin = static_cast<int>(spec.integer("forward_sm_margin"));
  }
  if (spec.has("activation")) {
    block.middle = read_activation("LayerNormMLP", spec["activation"]);
  } else if (spec.has("attention")) {
    block.middle = read_multi_head_attention(spec["attention"]);
  } else if (spec.has("hyena_mixer")) {
    block.middle = read_hyena_mixer(spec["hyena_mixer"]);
  }
  return block;
}

layers::LinearBackwardArguments read_linear_backward(const Spec& spec) {
  return {optional_state(spec), spec.tensors("accumulators"), spec.flag("overwrite"),
          spec.tensor("random_state"), spec.tensors("logs")};
}

void plan_blocks(layers::Pass& pass, const Spec& spec) {
  layers::plan_blocks(pass, read_precision(spec), spec.tensor("x"), spec.each("blocks", read_block));
}

void plan_hyena_mixer(layers::Pass& pass, const Spec& spec) {
  layers::plan_hyena_mixer(pass, read_hyena_mixer(spec["mixer"]), spec.tensor("x"));
}

void plan_quantize(layers::Pass& pass, const Spec& spec) {
  ops::Quantizer quantizer = read_quantizer(spec["quantizer"]);
  quantizer.scale = spec.tensor("scale");
  quantizer.amax = spec.tensor("amax");
  layers::plan_quantize(pass, quantizer, spec.tensor("x"));
}

void plan_bias_dropout_add(layers::Pass& pass, const Spec& spec) {
  layers::plan_bias_dropout_add(pass, spec.tensor("x"), spec.tensor("bias"), optional_dropout(spec),
                                spec.tensor("residual"));
}

void plan_cross_entropy(layers::Pass& pass, const Spec& spec) {
  layers::plan_cross_entropy(pass,
                             {spec.tensor("logits"), spec.tensor("targets"), spec.number("label_smoothing"),
                              spec.integer("ignore_index"), spec.flag("mean"), optional_ranks(spec)});
}

void plan_scale_update(layers::Pass& pass, const Spec& spec) {
  ops::update_scales(pass.program, pass.op,
                     {spec.dtype("format"), spec.number("margin"), spec.flag("most_recent")},
                     spec.each("states", read_state));
}

const PassKind kBlocks("BlocksPass", plan_blocks);
const PassKind kHyenaMixer("HyenaMixerPass", plan_hyena_mixer);
const PassKind kQuantize("QuantizePass", plan_quantize);
const PassKind kBiasDropoutAdd("BiasDropoutAddPass", plan_bias_dropout_add);
const PassKind kCrossEntropy("CrossEntropyPass", plan_cross_entropy);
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
          spec.integer("parts")};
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

// Hands the descriptions of passes of one op to the layers.
#include "bindings/parallel_specs.h"
#include "bindings/specs.h"
#include "layers/single_op.h"

namespace ng::bindings {
namespace {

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

const PassKind kQuantize("QuantizePass", plan_quantize);
const PassKind kBiasDropoutAdd("BiasDropoutAddPass", plan_bias_dropout_add);
const PassKind kCrossEntropy("CrossEntropyPass", plan_cross_entropy);

}  // namespace
}  // namespace ng::bindings

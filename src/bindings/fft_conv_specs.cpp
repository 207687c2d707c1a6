#include "bindings/conv_specs.h"
#include "layers/fft_conv_passes.h"

namespace ng::bindings {
namespace {

void plan_causal(layers::Pass& pass, const Spec& spec) {
  layers::plan_fft_conv(pass, {spec.tensor("x"), spec.tensor("weight")}, read_order(spec));
}

void plan_centred(layers::Pass& pass, const Spec& spec) {
  const auto kind = spec.integer("axes") == 2 ? ops::FftConvKind::kCentred2d : ops::FftConvKind::kCentred;
  layers::plan_fft_conv(pass, {spec.tensor("x"), spec.tensor("weight"), kind}, ops::TapOrder::kFir);
}

void plan_packed(layers::Pass& pass, const Spec& spec) {
  ops::PackedFftConv problem{spec.tensor("x"), spec.tensor("weight"), spec.tensor("offsets")};
  if (spec.has("most_length")) problem.most_length = spec.integer("most_length");
  layers::plan_packed_fft_conv(pass, problem, read_order(spec));
}

const PassKind kCausal("CausalFftConvPass", plan_causal);
const PassKind kCentred("CentredFftConvPass", plan_centred);
const PassKind kPacked("PackedFftConvPass", plan_packed);

}  // namespace
}  // namespace ng::bindings

#include "bindings/conv_specs.h"
#include "layers/conv_passes.h"

namespace ng::bindings {
namespace {

void plan_conv(layers::Pass& pass, const Spec& spec) {
  layers::plan_conv(pass,
                    {spec.tensor("x"), spec.tensor("weight"), spec.tensor("bias"), spec.tensor("state"),
                     spec.tensor("seq_idx"), spec.tensor("cu_seqlens"), spec.flag("silu")},
                    read_order(spec), spec.flag("any_width"), spec.flag("return_state"));
}

void plan_b2b_conv(layers::Pass& pass, const Spec& spec) {
  layers::plan_b2b_conv(pass,
                        {spec.tensor("x"), spec.tensor("projection"), spec.tensor("mixer"),
                         spec.tensor("skip"), spec.tensor("state")},
                        read_order(spec), spec.flag("return_state"));
}

void plan_conv_update(layers::Pass& pass, const Spec& spec) {
  layers::plan_conv_update(
      pass,
      {spec.tensor("x"), spec.tensor("state"), spec.tensor("weight"), spec.tensor("bias"),
       spec.tensor("positions"), spec.tensor("rows"), spec.flag("silu")},
      read_order(spec));
}

const PassKind kConv("ConvPass", plan_conv);
const PassKind kB2bConv("B2bConvPass", plan_b2b_conv);
const PassKind kConvUpdate("ConvUpdatePass", plan_conv_update);

}  // namespace
}  // namespace ng::bindings

#include "bindings/spec.h"
#include "layers/rearrange_pass.h"

namespace ng::bindings {
namespace {

void plan_rearrange(layers::Pass& pass, const Spec& spec) {
  layers::plan_rearrange(pass, spec.tensor("x"), spec.flag("bhl_to_lbh"));
}

const PassKind kRearrange("RearrangePass", plan_rearrange);

}  // namespace
}  // namespace ng::bindings

#include "bindings/conv_specs.h"
#include "bindings/spec.h"
#include "layers/modal_passes.h"

namespace ng::bindings {
namespace {

ops::Modes read_modes(const Spec& spec) { return {spec.tensor("log_poles"), spec.tensor("residues")}; }

void plan_modal_mixer(layers::Pass& pass, const Spec& spec) {
  layers::plan_modal_mixer(pass,
                           {spec.tensor("x"),
                            spec.tensor("projection_weight"),
                            read_modes(spec),
                            spec.tensor("skip"),
                            {spec.tensor("initial_history"), spec.tensor("initial_modes")}},
                           read_order(spec), spec.flag("return_state"));
}

void plan_implicit_filter(layers::Pass& pass, const Spec& spec) {
  layers::plan_implicit_filter(pass, read_modes(spec), spec.integer("length"));
}

const PassKind kModalMixer("ModalMixerPass", plan_modal_mixer);
const PassKind kImplicitFilter("ImplicitFilterPass", plan_implicit_filter);

}  // namespace
}  // namespace ng::bindings

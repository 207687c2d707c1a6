#include "layers/modal_passes.h"

#include "core/checks.h"
#include "layers/signal_pass.h"
#include "ops/modal/implicit_filter.h"

namespace ng::layers {
namespace {

ops::Modes new_gradients(Pass& pass, const ops::Modes& modes) {
  return {pass.new_gradient(modes.log_poles), pass.new_gradient(modes.residues)};
}

}  // namespace

void plan_modal_mixer(Pass& pass, ops::ModalMixer mixer, ops::TapOrder order, bool return_state) {
  Program& program = pass.program;
  mixer.projection = ops::in_fir_order(mixer.projection, order);
  ops::check_modal_mixer(pass.op, mixer);
  const Tensor x = mixer.x;
  // If x needs a transposing copy, backward gets that in its place.
  mixer.x = ops::modal_input(program, mixer);
  const std::vector<Tensor> others{mixer.projection, mixer.modes.log_poles, mixer.modes.residues,
                                   mixer.skip,       mixer.initial.history, mixer.initial.modes};
  const bool differentiates = pass.wants_gradient(x) || pass.wants_gradient(others);
  const Tensor y = new_result(pass, x, {x.size(0), x.size(1) / 3, x.size(2)});
  const ops::ModalState final = return_state ? ops::allocate_modal_state(program, mixer) : ops::ModalState{};
  const Tensor checkpoints = differentiates ? ops::allocate_modal_checkpoints(program, mixer) : Tensor{};
  ops::modal_mixer(program, pass.op, mixer, y, final, checkpoints);
  if (return_state) {
    pass.add_result(final.history);
    pass.add_result(final.modes);
  }

  if (!differentiates) return;
  for (const Tensor& tensor : others) program.keep(tensor);
  program.keep(mixer.x);
  program.keep(checkpoints);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const std::vector<Tensor>& grads = given.gradients;
    ops::modal_mixer_backward(
        later.program, later.op, mixer, checkpoints, grads.at(0),
        return_state ? ops::ModalState{grads.at(1), grads.at(2)} : ops::ModalState{},
        {new_signal_gradient(later, x),
         ops::in_fir_order(later.new_gradient(mixer.projection), order),
         new_gradients(later, mixer.modes),
         later.new_gradient(mixer.skip),
         {later.new_gradient(mixer.initial.history), later.new_gradient(mixer.initial.modes)}});
  };
}

void plan_implicit_filter(Pass& pass, const ops::Modes& modes, int64_t length) {
  const auto& [log_poles, residues] = modes;
  Check(pass.op, "log_poles", log_poles).present().real().rank(2);
  const DType dtype = log_poles.dtype == residues.dtype ? log_poles.dtype : accumulator_of(log_poles.dtype);
  const Tensor h = pass.program.temporary(dtype, log_poles.shape.with_last(length));
  ops::implicit_filter(pass.program, pass.op, modes, h);
  pass.add_result(h);

  if (!keep_for_backward(pass, {log_poles, residues})) return;
  pass.follower = [modes](Pass& later, const BackwardArguments& given) {
    ops::implicit_filter_backward(later.program, later.op, modes, given.gradients.at(0),
                                  new_gradients(later, modes));
  };
}

}  // namespace ng::layers

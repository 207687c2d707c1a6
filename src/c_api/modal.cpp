#include "narrowgauge/modal.h"

#include "c_api/filter.h"
#include "ops/modal/implicit_filter.h"
#include "ops/modal/modal_mixer.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::ModalMixer read_mixer(Call& call, const ng_modal_mixer_tensors* inputs, ops::TapOrder order) {
  const auto given = call.read("inputs", inputs);
  return {call.input("x", given.x),
          ops::in_fir_order(call.input("projection_weight", given.projection_weight), order),
          {call.input("log_poles", given.log_poles), call.input("residues", given.residues)},
          call.optional_input("skip", given.skip),
          {call.optional_input("initial_history", given.initial_history),
           call.optional_input("initial_modes", given.initial_modes)}};
}

ops::ModalMixerGradients read_gradients(Call& call, const ng_modal_mixer_tensors* gradients,
                                        ops::TapOrder order) {
  const auto given = call.read("gradients", gradients);
  return {call.optional_output("grad_x", given.x),
          ops::in_fir_order(call.optional_output("grad_projection_weight", given.projection_weight), order),
          {call.optional_output("grad_log_poles", given.log_poles),
           call.optional_output("grad_residues", given.residues)},
          call.optional_output("grad_skip", given.skip),
          {call.optional_output("grad_initial_history", given.initial_history),
           call.optional_output("grad_initial_modes", given.initial_modes)}};
}

}  // namespace

ng_status ng_implicit_filter(const DLTensor* log_poles, const DLTensor* residues, const DLTensor* h,
                             ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Modes modes{call.input("log_poles", log_poles), call.input("residues", residues)};
    ops::implicit_filter(call.program(), call.op(), modes, call.output("h", h));
  });
}

ng_status ng_implicit_filter_backward(const DLTensor* grad_h, const DLTensor* log_poles,
                                      const DLTensor* residues, const DLTensor* grad_log_poles,
                                      const DLTensor* grad_residues, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_h", grad_h);
    const ops::Modes modes{call.input("log_poles", log_poles), call.input("residues", residues)};
    ops::implicit_filter_backward(call.program(), call.op(), modes, gradient,
                                  {call.optional_output("grad_log_poles", grad_log_poles),
                                   call.optional_output("grad_residues", grad_residues)});
  });
}

ng_status ng_modal_mixer(const ng_modal_mixer_tensors* inputs, ng_tap_order tap_order, const DLTensor* y,
                         const DLTensor* final_history, const DLTensor* final_modes, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::ModalMixer mixer = read_mixer(call, inputs, read_tap_order(call, tap_order));
    const Tensor result = call.output("y", y);
    ops::modal_mixer(call.program(), call.op(), mixer, result,
                     {call.optional_output("final_history", final_history),
                      call.optional_output("final_modes", final_modes)});
  });
}

ng_status ng_modal_mixer_backward(const DLTensor* grad_y, const DLTensor* grad_final_history,
                                  const DLTensor* grad_final_modes, const ng_modal_mixer_tensors* inputs,
                                  ng_tap_order tap_order, const ng_modal_mixer_tensors* gradients,
                                  ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::TapOrder order = read_tap_order(call, tap_order);
    const ops::ModalMixer mixer = read_mixer(call, inputs, order);
    const Tensor gradient = call.input("grad_y", grad_y);
    const ops::ModalState grad_final{call.optional_input("grad_final_history", grad_final_history),
                                     call.optional_input("grad_final_modes", grad_final_modes)};
    ops::modal_mixer_backward(call.program(), call.op(), mixer, {}, gradient, grad_final,
                              read_gradients(call, gradients, order));
  });
}

#include "layers/conv_passes.h"

#include "layers/signal_pass.h"
#include "ops/conv/any_width.h"

namespace ng::layers {
namespace {

Tensor grad_final_state(const BackwardArguments& given) {
  return given.gradients.size() > 1 ? given.gradients[1] : Tensor{};
}

}  // namespace

void plan_conv(Pass& pass, ops::Conv conv, ops::TapOrder order, bool any_width, bool return_state) {
  conv.weight = ops::in_fir_order(conv.weight, order);
  const Dims state_shape = conv.state_shape(pass.op);
  const Tensor y = new_result(pass, conv.x, conv.x.shape);
  const Tensor final_state = return_state ? new_result(pass, conv.x, state_shape) : Tensor{};
  (any_width ? ops::causal_conv : ops::causal_conv1d)(pass.program, pass.op, conv, y, final_state);

  if (!keep_for_backward(pass, {conv.x, conv.weight, conv.bias, conv.state, conv.seq_idx, conv.cu_seqlens}))
    return;
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    (any_width ? ops::causal_conv_backward : ops::causal_conv1d_backward)(
        later.program, later.op, conv, given.gradients.at(0), grad_final_state(given),
        {new_signal_gradient(later, conv.x), ops::in_fir_order(later.new_gradient(conv.weight), order),
         later.new_gradient(conv.bias), new_signal_gradient(later, conv.state)});
  };
}

void plan_b2b_conv(Pass& pass, ops::B2bConv conv, ops::TapOrder order, bool return_state) {
  conv.projection = ops::in_fir_order(conv.projection, order);
  conv.mixer = ops::in_fir_order(conv.mixer, order);
  const Tensor y = new_result(pass, conv.x, conv.result_shape(pass.op));
  const Tensor final_state = return_state ? new_result(pass, conv.x, conv.state_shape(pass.op)) : Tensor{};
  ops::b2b_conv(pass.program, pass.op, conv, y, final_state);

  if (!keep_for_backward(pass, {conv.x, conv.projection, conv.mixer, conv.skip, conv.state})) return;
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    ops::b2b_conv_backward(
        later.program, later.op, conv, given.gradients.at(0), grad_final_state(given),
        {new_signal_gradient(later, conv.x), ops::in_fir_order(later.new_gradient(conv.projection), order),
         ops::in_fir_order(later.new_gradient(conv.mixer), order), later.new_gradient(conv.skip),
         new_signal_gradient(later, conv.state)});
  };
}

void plan_conv_update(Pass& pass, ops::ConvUpdate update, ops::TapOrder order) {
  update.weight = ops::in_fir_order(update.weight, order);
  ops::causal_conv1d_update(pass.program, pass.op, update, new_result(pass, update.x, update.x.shape));
}

}  // namespace ng::layers

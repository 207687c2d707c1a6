#include "layers/fft_conv_passes.h"

namespace ng::layers {
namespace {

template <class Problem>
void plan(Pass& pass, Problem problem, ops::TapOrder order, auto* forward, auto* backward) {
  const Tensor x = problem.x;
  const Tensor weight = problem.weight;
  problem.weight = ops::in_fir_order(weight, order);
  const Tensor y = pass.program.temporary(x.dtype, x.shape);
  forward(pass.program, pass.op, problem, y);
  pass.add_result(y);

  if (!pass.wants_gradient(x) && !pass.wants_gradient(weight)) return;
  pass.program.keep(x);
  pass.program.keep(weight);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const auto room_for = [&](const Tensor& argument) {
      return later.wants_gradient(argument) ? later.program.temporary(argument.dtype, argument.shape)
                                            : Tensor{};
    };
    const Tensor grad_x = room_for(x);
    const Tensor grad_weight = room_for(weight);
    backward(later.program, later.op, problem, given.gradients.at(0), grad_x,
             ops::in_fir_order(grad_weight, order));
    later.add_gradient(x, grad_x);
    later.add_gradient(weight, grad_weight);
  };
}

}  // namespace

void plan_fft_conv(Pass& pass, const ops::FftConv& problem, ops::TapOrder order) {
  plan(pass, problem, order, ops::fft_conv, ops::fft_conv_backward);
}

void plan_packed_fft_conv(Pass& pass, const ops::PackedFftConv& problem, ops::TapOrder order) {
  plan(pass, problem, order, ops::packed_fft_conv, ops::packed_fft_conv_backward);
  if (pass.follower) pass.program.keep(problem.offsets);
}

}  // namespace ng::layers

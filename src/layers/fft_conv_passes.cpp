#include "layers/fft_conv_passes.h"

#include "layers/signal_pass.h"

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

  if (!keep_for_backward(pass, {x, weight})) return;
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const Tensor grad_x = later.new_gradient(x);
    backward(later.program, later.op, problem, given.gradients.at(0), grad_x,
             ops::in_fir_order(later.new_gradient(weight), order));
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

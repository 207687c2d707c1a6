#include "layers/router_passes.h"

#include "core/checks.h"

namespace ng::layers {

void plan_route(Pass& pass, const ops::Router& router, const Tensor& logits) {
  Program& program = pass.program;
  Check(pass.op, "logits", logits).min_rank(1);
  const Tensor probs = program.temporary(logits.dtype, logits.shape);
  const Tensor mask = program.temporary(DType::kUInt8, {logits.rows(), logits.cols()});
  ops::route(program, pass.op, router, logits, probs, mask);
  pass.add_result(probs);
  pass.add_report(mask);
  if (!pass.wants_gradient(logits)) return;
  program.keep(logits);
  if (router.weighting != ops::Weighting::kAllAmongAll) program.keep(mask);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    ops::route_backward(later.program, later.op, router, logits, mask, given.gradients.at(0),
                        later.new_gradient(logits));
  };
}

void plan_balance_loss(Pass& pass, const ops::BalanceLoss& problem, const Tensor& probs) {
  const Tensor loss = pass.program.temporary(probs.dtype, {});
  ops::balance_loss(pass.program, pass.op, problem, probs, loss);
  pass.add_result(loss);
  if (!pass.wants_gradient(probs)) return;
  pass.program.keep(problem.counts);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    ops::balance_loss_backward(later.program, later.op, problem, given.gradients.at(0),
                               later.new_gradient(probs));
  };
}

}  // namespace ng::layers

#include "layers/softmax_pass.h"

#include "core/checks.h"

namespace ng::layers {

void plan_softmax(Pass& pass, const ops::Softmax& problem, const Tensor& x) {
  Program& program = pass.program;
  Check(pass.op, "the input", x).present().min_rank(1);
  const Tensor y = program.temporary(x.dtype, x.shape);
  const Tensor shares =
      pass.wants_gradient(problem.offsets) ? program.temporary(DType::kFloat32, {x.rows()}) : Tensor{};
  ops::softmax(program, pass.op, problem, x, y, shares);
  pass.add_result(y);
  if (!pass.wants_gradient(x) && !shares) return;
  program.keep(y);
  program.keep(shares);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const Tensor grad_x = later.program.temporary(x.dtype, x.shape);
    ops::softmax_backward(later.program, later.op, problem, y, shares, given.gradients.at(0), grad_x,
                          later.new_gradient(problem.offsets));
    later.add_gradient(x, grad_x);
  };
}

}  // namespace ng::layers

#include "layers/single_op.h"

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::layers {
namespace {

// Keeps `kept` for backward, and says so, if any of `arguments` wants a gradient.
bool keep_for(Pass& pass, const std::vector<Tensor>& arguments, const std::vector<Tensor>& kept) {
  if (!pass.wants_gradient(arguments)) return false;
  for (const Tensor& tensor : kept) pass.program.keep(tensor);
  return true;
}

// Room for the gradient of `argument`, shaped like `stand_in`, if that is wanted.
Tensor gradient_for(Pass& pass, const Tensor& argument, const Tensor& stand_in) {
  return pass.wants_gradient(argument) ? pass.program.temporary(stand_in.dtype, stand_in.shape) : Tensor{};
}

}  // namespace

void plan_cross_entropy(Pass& pass, const ops::CrossEntropy& problem) {
  Program& program = pass.program;
  Check(pass.op, "inp", problem.logits).present().min_rank(1);
  const Tensor loss = program.temporary(DType::kFloat32, problem.mean ? Dims{} : problem.targets.shape);
  const Tensor statistics = program.temporary(DType::kFloat32, ops::cross_entropy_statistics_shape(problem));
  pass.calls_back = static_cast<bool>(problem.ranks);
  ops::cross_entropy(program, pass.op, problem, loss, statistics);
  pass.add_result(loss);
  keep_for(pass, {problem.logits}, {problem.logits, problem.targets, statistics});
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const Tensor gradient = gradient_for(later, problem.logits, problem.logits);
    ops::cross_entropy_backward(later.program, later.op, problem, statistics, given.gradients.at(0),
                                gradient);
    later.add_gradient(problem.logits, gradient);
  };
}

void plan_bias_dropout_add(Pass& pass, const Tensor& x, const Tensor& bias, const ops::Dropout& dropout,
                           const Tensor& residual) {
  const ops::Producer sum = ops::bias_dropout_add(pass.program, pass.op, x, bias, dropout, residual);
  pass.add_result(ops::materialize(pass.program, sum).view(x.shape));
  keep_for(pass, {x, bias, residual}, {dropout.random_state, dropout.starts});
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const Tensor& grad = given.gradients.at(0);
    const ops::Outputs gradients{.plain = gradient_for(later, x, x),
                                 .column_sums = gradient_for(later, bias, bias)};
    ops::write(later.program, ops::bias_dropout_add(later.program, later.op, grad, {}, dropout, {}), {},
               gradients);
    later.add_gradient(x, gradients.plain);
    later.add_gradient(bias, gradients.column_sums);
    if (const Tensor passed_on = gradient_for(later, residual, residual)) {
      ops::copy(later.program, grad, passed_on);
      later.add_gradient(residual, passed_on);
    }
  };
}

void plan_quantize(Pass& pass, const ops::Quantizer& quantizer, const Tensor& x) {
  Program& program = pass.program;
  Check(pass.op, "the input", x).present().wide().min_rank(1);
  Check(pass.op, "scale", quantizer.scale).scalar();
  Check(pass.op, "amax", quantizer.amax).scalar();
  ensure(quantizer.blocks() == Blocks::kNone, "this pass has one scale");
  if (quantizer.scaling == ops::Scaling::kDelayed) Check(pass.op, "scale", quantizer.scale).present();
  const ops::Outputs outputs{.rowwise = program.temporary(quantizer.format, x.shape),
                             .columnwise = program.temporary(quantizer.format, {x.cols(), x.rows()}),
                             .scale_inv = program.temporary(DType::kFloat32, {1})};
  ops::write(program, ops::identity(program, x), quantizer, outputs);
  for (const Tensor& result : {outputs.rowwise, outputs.columnwise, outputs.scale_inv})
    pass.add_result(result);
}

}  // namespace ng::layers

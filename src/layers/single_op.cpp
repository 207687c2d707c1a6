#include "layers/single_op.h"

#include "core/checks.h"
#include "ops/copy/copy.h"

namespace ng::layers {
namespace {

// Keeps `kept` for backward, if any of `arguments` wants a gradient.
void keep_for(Pass& pass, const std::vector<Tensor>& arguments, const std::vector<Tensor>& kept) {
  if (!pass.wants_gradient(arguments)) return;
  for (const Tensor& tensor : kept) pass.program.keep(tensor);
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
    const Tensor gradient = later.new_gradient(problem.logits);
    ops::cross_entropy_backward(later.program, later.op, problem, statistics, given.gradients.at(0),
                                gradient);
  };
}

void plan_bias_dropout_add(Pass& pass, const Tensor& x, const Tensor& bias, ops::Dropout dropout,
                           const Tensor& residual) {
  pass.calls_back = !dropout.sharers.empty();
  ops::agree_on_paths(pass.program, dropout);
  const ops::Producer sum = ops::bias_dropout_add(pass.program, pass.op, x, bias, dropout, residual);
  pass.add_result(ops::materialize(pass.program, sum).view(x.shape));
  keep_for(pass, {x, bias, residual}, {dropout.random_state, dropout.starts});
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const Tensor& grad = given.gradients.at(0);
    const ops::Outputs gradients{.plain = later.new_gradient(x), .column_sums = later.new_gradient(bias)};
    ops::write(later.program, ops::bias_dropout_add(later.program, later.op, grad, {}, dropout, {}), {},
               gradients);
    if (const Tensor passed_on = later.new_gradient(residual)) ops::copy(later.program, grad, passed_on);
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

#include "layers/expert_passes.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/grouped/moves.h"

namespace ng::layers {
namespace {

Tensor regrouped(Program& program, const Tensor& x, const ops::Groups& from, const ops::Groups& to) {
  Tensor out = program.temporary(x.dtype, {to.rows, x.cols()});
  ops::regroup(program, x, from, out, to);
  return out;
}

struct Expert {
  Linear linear;
  int64_t first_row;
  int64_t rows;

  Tensor part_of(const Tensor& matrix) const { return matrix.slice(0, first_row, rows); }
};

// Takes the experts by value: one forward plan may be followed by several backward ones.
void plan_loop_backward(Pass& pass, const BackwardArguments& arguments, const Tensor& x,
                        std::vector<Expert> experts) {
  Program& program = pass.program;
  const Tensor grad_y = ops::as_matrix(program, arguments.gradients.at(0));
  const Tensor grad_x = pass.new_gradient(x);
  for (size_t i = 0; i < experts.size(); ++i) {
    Expert& expert = experts[i];
    if (!expert.linear.differentiates()) continue;
    const Tensor grad = expert.linear.backward(pass, ops::identity(program, expert.part_of(grad_y)),
                                               arguments.linears.at(i), {});
    if (grad_x) ops::copy(program, grad, expert.part_of(grad_x.view({x.rows(), x.cols()})));
  }
  if (std::ranges::none_of(experts, &Linear::owes_weight_gradient, &Expert::linear)) return;
  pass.follower = [experts](Pass& later, const BackwardArguments& given) {
    for (size_t i = 0; i < experts.size(); ++i) {
      if (experts[i].linear.owes_weight_gradient())
        experts[i].linear.weight_gradient(later, given.linears.at(i));
    }
  };
}

}  // namespace

void plan_regroup(Pass& pass, const Tensor& x, const RowCounts& from, const RowCounts& to, int64_t rows) {
  Check(pass.op, "the input", x).present().min_rank(1);
  const ops::Groups source = from.groups(pass.program, pass.op, x.rows());
  const ops::Groups result = to.groups(pass.program, pass.op, rows);
  pass.add_result(regrouped(pass.program, x, source, result));
  if (!pass.wants_gradient(x)) return;
  source.keep(pass.program);
  result.keep(pass.program);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    later.add_gradient(x, regrouped(later.program, given.gradients.at(0), result, source));
  };
}

void plan_expert_loop(Pass& pass, const Precision& precision, const Tensor& x,
                      const std::vector<LinearOptions>& experts, const std::vector<int64_t>& row_counts) {
  Program& program = pass.program;
  Check(pass.op, "the input", x).present().wide().min_rank(1);
  ensure(!experts.empty() && experts.size() == row_counts.size(), "each expert has a row count");
  ops::check_counts(pass.op, "m_splits", row_counts, x.rows());
  const Tensor matrix = ops::as_matrix(program, ops::cast(program, x, precision.dtype));
  std::vector<Expert> planned;
  Tensor y;
  int64_t first_row = 0;
  for (size_t i = 0; i < experts.size(); ++i) {
    Expert& expert = planned.emplace_back(Expert{{pass, precision, experts[i]}, first_row, row_counts[i]});
    expert.linear.check_input(pass, x.shape);
    if (!y) y = program.temporary(precision.dtype, {x.rows(), expert.linear.out_features()});
    require(expert.linear.out_features() == y.cols(),
            "{}: weight{} has {} rows, but weight0 has {}. Give all experts one shape.", pass.op, i,
            expert.linear.out_features(), y.cols());
    const ops::Producer rows = ops::identity(program, expert.part_of(matrix));
    ops::copy(program, expert.linear.forward(pass, rows, pass.wants_gradient(x), {}), expert.part_of(y));
    first_row += expert.rows;
  }
  pass.add_result(y.view(x.shape.with_last(y.cols())));
  pass.follower = [x, planned](Pass& later, const BackwardArguments& given) {
    plan_loop_backward(later, given, x, planned);
  };
}

}  // namespace ng::layers

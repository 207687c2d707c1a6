#include "ops/conv/b2b.h"

#include "core/checks.h"
#include "ops/conv/b2b_staged.h"
#include "ops/conv/combine.h"
#include "ops/conv/conv_backends.h"
#include "ops/conv/filter.h"
#include "ops/conv/operands.h"
#include "ops/conv/signal.h"

namespace ng::ops {
namespace {

int64_t history_of(const B2bConv& problem) { return problem.projection.size(1) + problem.mixer.size(1) - 2; }

bool fits_one_kernel(const Target& target, const B2bConv& problem) {
  return !target.cuda ||
         (problem.projection.size(1) <= kMostProjectionTaps && problem.mixer.size(1) <= kMostTapsAtOnce);
}

Team team_for(const Program& program, const B2bConv& problem, bool backward) {
  return choose_b2b_team(program.target(), problem.x, problem.projection.size(1), problem.mixer.size(1),
                         backward);
}

// `x` and `y` are laid out for the team.
Arguments<B2bParams> arguments(const Program& program, const Team& team, const B2bConv& problem,
                               const Tensor& x, const Tensor& y, bool backward) {
  Arguments<B2bParams> args;
  args->extent =
      divide_rows(program.target(), team, y, history_of(problem), backward, static_cast<bool>(problem.state));
  bind(args, args->x, x, problem.state);
  bind(args, args->y.now, y);
  bind(args, args->projection, problem.projection, problem.x.size(1));
  bind(args, args->mixer, problem.mixer, y.size(1));
  bind(args, args->skip, problem.skip, y.size(1));
  args->dtype = y.dtype;
  return args;
}

void launch(Program& program, const Team& team, const Arguments<B2bParams>& args, bool backward) {
  if (program.target().cuda) return b2b_cuda(program, team, args, backward);
  program.call(args, backward ? b2b_backward_cpu : b2b_cpu);
}

void fused(Program& program, const B2bConv& problem, const Tensor& y) {
  Team team = team_for(program, problem, false);
  UnitStride layout(program, team.axis());
  const Tensor x = layout.input(problem.x);
  const Tensor result = layout.output(y);
  team.fit({x, result});
  launch(program, team, arguments(program, team, problem, x, result, false), false);
  layout.finish();
}

void fused_backward(Program& program, const B2bConv& problem, const Tensor& grad_y,
                    const B2bConv& gradients) {
  Team team = team_for(program, problem, true);
  UnitStride layout(program, team.axis());
  const Tensor x = layout.input(problem.x);
  const Tensor upstream = layout.input(grad_y);
  const Tensor grad_x = layout.output(gradients.x);
  team.fit({x, upstream, grad_x});
  Arguments<B2bParams> args = arguments(program, team, problem, x, upstream, true);
  const PartialSums grad_projection(program, gradients.projection, problem.x.size(1), args->extent);
  const PartialSums grad_mixer(program, gradients.mixer, grad_y.size(1), args->extent);
  const PartialSums grad_skip(program, gradients.skip, grad_y.size(1), args->extent);
  bind(args, args->grad_x, grad_x, gradients.state);
  grad_projection.bind(args, args->grad_projection);
  grad_mixer.bind(args, args->grad_mixer);
  grad_skip.bind(args, args->grad_skip);
  launch(program, team, args, true);
  grad_projection.finish(program);
  grad_mixer.finish(program);
  grad_skip.finish(program);
  layout.finish();
}

}  // namespace

Dims B2bConv::result_shape(std::string_view op) const {
  check_signal(op, x);
  require(x.size(1) % 3 == 0, "{}: x has shape {}. Pass three interleaved channels for each of the result's.",
          op, x.shape);
  const int64_t channels = x.size(1) / 3;
  check_filter(op, "projection_weight", projection, x, x.size(1));
  check_filter(op, "mixer_weight", mixer, x, channels);
  check_parameter(op, "skip", skip, x);
  Check(op, "skip", skip).shape({channels});
  Check(op, "initial_state", state).dtype(x.dtype).shape(x.shape.with_last(history_of(*this)));
  return {x.size(0), channels, x.size(2)};
}

Dims B2bConv::state_shape(std::string_view op) const {
  result_shape(op);
  return x.shape.with_last(history_of(*this));
}

void b2b_conv(Program& program, std::string_view op, const B2bConv& problem, const Tensor& y,
              const Tensor& final_state) {
  Check(op, "y", y).present().shape(problem.result_shape(op)).dtype(problem.x.dtype);
  Check(op, "the final state", final_state).dtype(y.dtype).shape(problem.state_shape(op));
  if (y.numel() > 0 && fits_one_kernel(program.target(), problem)) {
    fused(program, problem, y);
  } else if (y.numel() > 0) {
    staged_b2b(program, op, problem, y);
  }
  copy_tail(program, problem.state, problem.x, final_state);
}

void b2b_conv_backward(Program& program, std::string_view op, const B2bConv& problem, const Tensor& grad_y,
                       const Tensor& grad_final_state, const B2bConv& gradients) {
  Check(op, "grad_y", grad_y).present().shape(problem.result_shape(op)).dtype(problem.x.dtype);
  Check(op, "grad_final_state", grad_final_state).dtype(grad_y.dtype).shape(problem.state_shape(op));
  check_gradient(op, "x", gradients.x, problem.x);
  check_gradient(op, "projection_weight", gradients.projection, problem.projection);
  check_gradient(op, "mixer_weight", gradients.mixer, problem.mixer);
  check_gradient(op, "skip", gradients.skip, problem.skip);
  check_gradient(op, "initial_state", gradients.state, problem.state);
  if (grad_y.numel() == 0) {
    fill_each_with_zero(program, {gradients.projection, gradients.mixer, gradients.skip, gradients.state});
  } else if (fits_one_kernel(program.target(), problem)) {
    fused_backward(program, problem, grad_y, gradients);
  } else {
    staged_b2b_backward(program, op, problem, grad_y, gradients);
  }
  add_tail_gradient(program, grad_final_state, grad_y.size(2), gradients.state, gradients.x);
}

}  // namespace ng::ops

#include "ops/conv/b2b_staged.h"

#include "ops/conv/any_width.h"
#include "ops/conv/combine.h"
#include "ops/conv/operands.h"
#include "ops/conv/signal.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

Tensor like(Program& program, const Tensor& model) { return program.temporary(model.dtype, model.shape); }

// Member i of each triple of channels.
Tensor member(const Tensor& triples, int64_t i) {
  return triples.view({triples.size(0), triples.size(1) / 3, 3, triples.size(2)}).select(2, i);
}

// The stages of an FP16 mixer may lie far outside its range.
DType stage_type(DType dtype) { return dtype == DType::kFloat16 ? DType::kFloat32 : dtype; }

// The signals before the last gate, over the state and x together.
struct Stages {
  Tensor x;
  Tensor projected;
  Tensor u;
  Tensor mixed;

  Stages(Program& program, std::string_view op, const B2bConv& problem)
      : x(cast(program, joined(program, problem.state, problem.x), stage_type(problem.x.dtype))),
        projected(like(program, x)),
        u(like(program, member(projected, 0))),
        mixed(like(program, u)) {
    causal_conv1d(program, op, {x, problem.projection}, projected);
    combine(program, member(projected, 1), member(projected, 2), {}, u);
    causal_conv(program, op, {u, problem.mixer}, mixed);
    if (!problem.skip) return;
    const Tensor skipped = like(program, u);
    causal_conv1d(program, op, {u, as_filter(problem.skip)}, skipped);
    combine(program, skipped, {}, mixed, mixed);
  }
};

}  // namespace

void staged_b2b(Program& program, std::string_view op, const B2bConv& problem, const Tensor& y) {
  const Stages stages(program, op, problem);
  const auto now = [&](const Tensor& signal) {
    return signal.slice(2, signal.size(2) - y.size(2), y.size(2));
  };
  const Tensor gated = stages.x.dtype == y.dtype ? y : now(stages.mixed);
  combine(program, now(member(stages.projected, 0)), now(stages.mixed), {}, gated);
  if (gated.dtype != y.dtype) copy(program, gated, y);
}

void staged_b2b_backward(Program& program, std::string_view op, const B2bConv& problem, const Tensor& grad_y,
                         const B2bConv& gradients) {
  const Stages stages(program, op, problem);
  const Tensor grad_out = like(program, stages.u);
  copy_tail(program, {}, grad_y, grad_out);
  const Tensor grad_projected = like(program, stages.projected);
  combine(program, grad_out, stages.mixed, {}, member(grad_projected, 0));
  const Tensor& grad_mixed = stages.mixed;
  combine(program, grad_out, member(stages.projected, 0), {}, grad_mixed);

  const Tensor grad_u = like(program, stages.u);
  causal_conv_backward(program, op, {stages.u, problem.mixer}, grad_mixed, {}, {grad_u, gradients.mixer});
  if (problem.skip) {
    causal_conv1d_backward(program, op, {stages.u, as_filter(problem.skip)}, grad_mixed, {},
                           {grad_out, as_filter(gradients.skip)});
    combine(program, grad_out, {}, grad_u, grad_u);
  }
  combine(program, grad_u, member(stages.projected, 2), {}, member(grad_projected, 1));
  combine(program, grad_u, member(stages.projected, 1), {}, member(grad_projected, 2));

  const Tensor& grad_x = stages.projected;
  causal_conv1d_backward(program, op, {stages.x, problem.projection}, grad_projected, {},
                         {grad_x, gradients.projection});
  split(program, grad_x, gradients.state, gradients.x);
}

}  // namespace ng::ops

#include "ops/modal/implicit_filter.h"

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/modal/implicit_filter_backends.h"

namespace ng::ops {
namespace {

void check(std::string_view op, const Modes& modes, std::string_view name, const Tensor& h) {
  Check(op, name, h).present().real().rank(2);
  check_modes(op, modes, h);
  Check(op, name, h).shape(modes.log_poles.shape.with_last(h.cols()));
}

Arguments<ImplicitFilterParams> arguments(const Modes& modes, const Tensor& h) {
  Arguments<ImplicitFilterParams> args;
  args->extent = extent_of(h.view({1, h.rows(), h.cols()}), 0, 0, kFilterSpan);
  bind(args, args->modes, modes, h.rows());
  args.bind(args->h, h);
  return args;
}

// A warp to a span.
Launch over_spans(const char* kernel, const ImplicitFilterParams& p) {
  return {"ops/modal/implicit_filter.cu", format("ng::{}<{}>", kernel, kernel_type(p.h.dtype)), p.tasks(),
          32};
}

}  // namespace

void implicit_filter(Program& program, std::string_view op, const Modes& modes, const Tensor& h) {
  check(op, modes, "h", h);
  if (h.numel() == 0) return;
  write_matrix(program, h, [&](const Tensor& matrix) {
    const Arguments<ImplicitFilterParams> args = arguments(modes, matrix);
    if (!program.target().cuda) return program.call(args, implicit_filter_cpu);
    program.launch(over_spans("implicit_filter", *args), {args});
  });
}

void implicit_filter_backward(Program& program, std::string_view op, const Modes& modes, const Tensor& grad_h,
                              const Modes& gradients) {
  check(op, modes, "grad_h", grad_h);
  check_gradients(op, gradients, modes);
  if (grad_h.numel() == 0) return fill_each_with_zero(program, {gradients.log_poles, gradients.residues});
  Arguments<ImplicitFilterParams> args = arguments(modes, as_matrix(program, grad_h));
  const ModePartialSums partials(program, gradients, args->extent);
  partials.bind(args, args->grad_modes);
  if (program.target().cuda) {
    program.launch(over_spans("implicit_filter_backward", *args), {args});
  } else {
    program.call(args, implicit_filter_backward_cpu);
  }
  partials.finish(program);
}

}  // namespace ng::ops

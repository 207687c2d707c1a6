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
  args->channels = h.rows();
  args->length = h.cols();
  bind_modes(args, args->modes, modes, h.rows());
  args.bind(args->h, h);
  return args;
}

// A warp to a span.
Launch over_spans(const char* kernel, const ImplicitFilterParams& p) {
  return {"ops/modal/implicit_filter.cu", format("ng::{}<{}>", kernel, kernel_type(p.h.dtype)),
          p.channels * p.spans(), 32};
}

}  // namespace

void implicit_filter(Program& program, std::string_view op, const Modes& modes, const Tensor& h) {
  check(op, modes, "h", h);
  Check(op, "h", h).writable();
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
  Arguments<ImplicitFilterParams> args = arguments(modes, as_matrix(program, grad_h));
  const Dims shape{args->spans(), args->channels, args->modes.count};
  const Tensor log_pole_shares = program.temporary(accumulator_of(grad_h.dtype), shape);
  const Tensor residue_shares = program.temporary(accumulator_of(grad_h.dtype), shape);
  args.bind(args->log_pole_shares, log_pole_shares);
  args.bind(args->residue_shares, residue_shares);
  if (program.target().cuda) {
    program.launch(over_spans("implicit_filter_backward", *args), {args});
  } else {
    program.call(args, implicit_filter_backward_cpu);
  }
  sum_gradients(program, {{log_pole_shares, gradients.log_poles}, {residue_shares, gradients.residues}});
}

}  // namespace ng::ops

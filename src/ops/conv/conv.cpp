#include "ops/conv/conv.h"

#include "core/checks.h"
#include "ops/conv/combine.h"
#include "ops/conv/conv_backends.h"
#include "ops/conv/filter.h"
#include "ops/conv/offsets.h"
#include "ops/conv/operands.h"
#include "ops/conv/scaled_product.h"
#include "ops/conv/sequences.h"
#include "ops/conv/signal.h"

namespace ng::ops {
namespace {

bool is_packed(const Conv& problem) { return problem.seq_idx || problem.cu_seqlens; }

void check_state(std::string_view op, std::string_view name, const Conv& problem, const Dims& shape,
                 const Tensor& state) {
  require(!state || !is_packed(problem),
          "{}: {} is given with {}, but packed sequences have no state. Leave one out.", op, name,
          problem.seq_idx ? "seq_idx" : "cu_seqlens");
  Check(op, name, state).dtype(problem.x.dtype).shape(shape);
}

// A problem on its way to a kernel.
struct Prepared {
  ConvMethod method;
  UnitStride layout;
  Sequences sequences;
  Conv problem;

  Prepared(Program& program, std::string_view op, const Conv& given)
      : method(ConvMethod::choose(program.target(), given.x, given.weight.size(1), is_packed(given))),
        layout(program, method.axis()),
        sequences(number_sequences(program, op, given.x, given.seq_idx, given.cu_seqlens)),
        problem(given) {
    problem.x = layout.input(given.x);
  }

  Arguments<ConvParams> arguments(const ConvExtent& extent, const Tensor& y, Finish finish) const {
    Arguments<ConvParams> args;
    args->extent = extent;
    bind(args, args->x, problem.x, problem.state);
    bind(args, args->y.now, y);
    bind(args, args->weight, problem.weight, y.size(1));
    bind(args, args->bias, problem.bias, y.size(1));
    args.bind(args->sequences, sequences.numbers);
    args->sequences_stride = sequences.numbers ? sequences.numbers.stride(0) : 0;
    args->finish = finish;
    args->dtype = y.dtype;
    return args;
  }

  void forward(Program& program, const Tensor& y, Finish finish) {
    const ConvExtent extent = method.divide(program.target(), {problem.x, y}, false, false);
    method.forward(program, arguments(extent, y, finish));
  }
};

void plan_backward(Program& program, Prepared prepared, Tensor grad_y, const ConvGradients& gradients) {
  const Conv& problem = prepared.problem;
  Finish finish = problem.silu ? Finish::kSilu : Finish::kNone;
  grad_y = prepared.layout.input(grad_y);
  Tensor peaks;
  // Recomputing a long filter's sums would triple its kernel's halo, so that is a pass of its own.
  if (problem.silu && prepared.method.kernel == ConvKernel::kLong) {
    const Tensor slopes = laid_out_like(program, problem.x, grad_y.shape);
    prepared.forward(program, slopes, Finish::kSiluSlope);
    if (slopes.dtype == DType::kFloat16) {
      peaks = scaled_product(program, slopes, grad_y);
    } else {
      combine(program, slopes, grad_y, {}, slopes);
    }
    grad_y = slopes;
    finish = Finish::kNone;
  }
  const Tensor grad_x = prepared.layout.output(gradients.x);
  const ConvExtent extent = prepared.method.divide(program.target(), {problem.x, grad_y, grad_x}, true,
                                                   static_cast<bool>(problem.state));
  const PartialSums grad_weight(program, gradients.weight, grad_y.size(1), extent);
  const PartialSums grad_bias(program, gradients.bias, grad_y.size(1), extent);
  Arguments<ConvParams> args = prepared.arguments(extent, grad_y, finish);
  args.bind(args->peaks, peaks);
  bind(args, args->grad_x, grad_x, gradients.state);
  grad_weight.bind(args, args->grad_weight);
  grad_bias.bind(args, args->grad_bias);
  prepared.method.backward(program, args, gradients.x || gradients.state, gradients.weight || gradients.bias);
  grad_weight.finish(program);
  grad_bias.finish(program);
  prepared.layout.finish();
  for (const Tensor& gradient : {gradients.x, gradients.weight, as_filter(gradients.bias)}) {
    poison_if_refused(program, prepared.sequences.refused, gradient);
  }
}

// The problem without most of the taps that reach no sample. What is left takes the kernels of any long
// filter.
Conv cropped(Conv problem) {
  const int64_t reach = round_up(problem.x.size(2), kMostTapsAtOnce);
  if (!problem.state && problem.weight.size(1) > reach) problem.weight = problem.weight.slice(1, 0, reach);
  return problem;
}

}  // namespace

Dims Conv::state_shape(std::string_view op) const {
  check_signal(op, x);
  check_filter(op, "weight", weight, x, x.size(1));
  check_parameter(op, "bias", bias, x);
  Check(op, "bias", bias).shape({x.size(1)});
  check_packing(op, x, seq_idx, cu_seqlens);
  Dims shape = x.shape.with_last(weight.size(1) - 1);
  check_state(op, "initial_state", *this, shape, state);
  return shape;
}

void check_conv(std::string_view op, const Conv& problem, const Tensor& y, const Tensor& final_state) {
  check_state(op, "return_state or final_state", problem, problem.state_shape(op), final_state);
  Check(op, "y", y).present().like(problem.x);
}

void check_conv_backward(std::string_view op, const Conv& problem, const Tensor& grad_y,
                         const Tensor& grad_final_state, const ConvGradients& gradients) {
  check_state(op, "grad_final_state", problem, problem.state_shape(op), grad_final_state);
  Check(op, "grad_y", grad_y).present().like(problem.x);
  check_gradient(op, "x", gradients.x, problem.x);
  check_gradient(op, "weight", gradients.weight, problem.weight);
  check_gradient(op, "bias", gradients.bias, problem.bias);
  check_gradient(op, "initial_state", gradients.state, problem.state);
}

void causal_conv1d(Program& program, std::string_view op, const Conv& problem, const Tensor& y,
                   const Tensor& final_state) {
  check_conv(op, problem, y, final_state);
  if (y.numel() > 0) {
    Prepared prepared(program, op, cropped(problem));
    prepared.forward(program, prepared.layout.output(y), problem.silu ? Finish::kSilu : Finish::kNone);
    prepared.layout.finish();
    poison_if_refused(program, prepared.sequences.refused, y);
  }
  copy_tail(program, problem.state, problem.x, final_state);
}

void causal_conv1d_backward(Program& program, std::string_view op, const Conv& problem, const Tensor& grad_y,
                            const Tensor& grad_final_state, const ConvGradients& gradients) {
  check_conv_backward(op, problem, grad_y, grad_final_state, gradients);
  if (grad_y.numel() > 0) {
    const Conv used = cropped(problem);
    ConvGradients wanted = gradients;
    if (const int64_t taps = used.weight.size(1); gradients.weight) {
      wanted.weight = gradients.weight.slice(1, 0, taps);
      fill_each_with_zero(program, {gradients.weight.slice(1, taps, gradients.weight.size(1) - taps)});
    }
    plan_backward(program, Prepared(program, op, used), grad_y, wanted);
  } else {
    fill_each_with_zero(program, {gradients.weight, gradients.bias, gradients.state});
  }
  add_tail_gradient(program, grad_final_state, grad_y.size(2), gradients.state, gradients.x);
}

}  // namespace ng::ops

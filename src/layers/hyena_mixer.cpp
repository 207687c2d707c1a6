#include "layers/hyena_mixer.h"

#include "core/checks.h"
#include "ops/conv/filter.h"
#include "ops/conv/signal.h"
#include "ops/hyena_filter/hyena_filter.h"

namespace ng::layers {
namespace {

Tensor column_major(Program& program, DType dtype, int64_t rows, int64_t cols) {
  return program.temporary(dtype, {cols, rows}).transposed();
}

}  // namespace

Tensor HyenaMixer::signal(const Tensor& matrix) const {
  if (!matrix) return matrix;
  const Tensor tokens = matrix.view(shape_.with_last(matrix.cols()));
  return (options_.sequence_first ? tokens.transposed(0, 1) : tokens).transposed();
}

std::vector<Tensor> HyenaMixer::final_state() const {
  std::vector<Tensor> state{final_.history, final_.modes};
  std::erase_if(state, [](const Tensor& part) { return !part; });
  return state;
}

// The ops would name their own arguments, which are not those of the layer.
void HyenaMixer::check(std::string_view op, const Tensor& x) const {
  const int64_t channels = x.size(1) / 3;
  const auto& [projection, filter, decay, log_rates, residues, skip, initial, return_state, sequence_first] =
      options_;
  ops::check_filter(op, "projection_weight", projection, x, x.size(1));
  if (filter) {
    ops::check_filter(op, "weight", filter, x, channels);
    Check(op, "decay", decay).wide().shape(filter.shape);
  } else {
    ops::check_filter(op, "log_rates", log_rates, x, channels);
    Check(op, "residues", residues).present().wide().shape(log_rates.shape);
    Check(op, "initial_state[1]", initial.modes)
        .dtype(DType::kFloat32)
        .shape({x.size(0), channels, residues.cols()});
  }
  const int64_t history = projection.cols() - 1 + (filter ? filter.cols() - 1 : 0);
  Check(op, "initial_state[0]", initial.history).dtype(x.dtype).shape(x.shape.with_last(history));
}

ops::B2bConv HyenaMixer::explicit_problem() const {
  return {x_, options_.projection, filter_, options_.skip, options_.initial.history};
}

ops::ModalMixer HyenaMixer::modal_problem() const {
  return {x_, options_.projection, {filter_, options_.residues}, options_.skip, options_.initial};
}

ops::Producer HyenaMixer::forward(Pass& pass, const Tensor& x, const Dims& shape, bool input_wants_gradient) {
  shape_ = shape;
  const Tensor y = column_major(pass.program, x.dtype, x.rows(), x.cols() / 3);
  mix(pass, signal(x), input_wants_gradient, signal(y));
  return ops::identity(pass.program, y);
}

Tensor HyenaMixer::backward(Pass& pass, const Tensor& grad_y,
                            std::span<const Tensor> grad_final_state) const {
  Tensor grad_x =
      input_wants_gradient_ ? column_major(pass.program, x_.dtype, grad_y.rows(), x_.size(1)) : Tensor{};
  mix_backward(pass, signal(grad_y), grad_final_state, signal(grad_x));
  return grad_x;
}

void HyenaMixer::mix(Pass& pass, const Tensor& x, bool input_wants_gradient, const Tensor& y) {
  Program& program = pass.program;
  const HyenaMixerOptions& o = options_;
  check(pass.op, x);
  if (pass.wants_gradient(o.decay))
    fail(Fault::kUnsupported, "{}: decay requires a gradient, but it is a constant. Detach it.", pass.op);
  x_ = x;
  input_wants_gradient_ = input_wants_gradient;
  differentiates_ =
      input_wants_gradient || pass.wants_gradient(std::vector{o.projection, o.filter, o.log_rates, o.residues,
                                                              o.skip, o.initial.history, o.initial.modes});

  if (o.filter) {
    filter_ = o.decay ? ops::modulate(program, o.filter, o.decay, DType::kFloat32) : o.filter;
    const ops::B2bConv problem = explicit_problem();
    if (o.return_state) final_.history = program.temporary(x.dtype, problem.state_shape(pass.op));
    ops::b2b_conv(program, pass.op, problem, y, final_.history);
  } else {
    filter_ = ops::stable_log_poles(program, o.log_rates);
    const ops::ModalMixer problem = modal_problem();
    if (o.return_state) final_ = ops::allocate_modal_state(program, problem);
    if (differentiates_) checkpoints_ = ops::allocate_modal_checkpoints(program, problem);
    ops::modal_mixer(program, pass.op, problem, y, final_, checkpoints_);
  }
  if (!differentiates_) return;
  for (const Tensor& tensor : {x, o.projection, filter_, o.decay, o.residues, o.skip, o.initial.history,
                               o.initial.modes, checkpoints_})
    program.keep(tensor);
}

void HyenaMixer::mix_backward(Pass& pass, const Tensor& grad_y, std::span<const Tensor> grad_final_state,
                              const Tensor& grad_x) const {
  Program& program = pass.program;
  const HyenaMixerOptions& o = options_;
  const Tensor& parameter = o.filter ? o.filter : o.log_rates;
  const Tensor grad_filter =
      pass.wants_gradient(parameter) ? program.temporary(filter_.dtype, filter_.shape) : Tensor{};
  const Tensor grad_history = o.return_state ? grad_final_state.front() : Tensor{};
  if (o.filter) {
    ops::b2b_conv_backward(program, pass.op, explicit_problem(), grad_y, grad_history,
                           {grad_x, pass.new_gradient(o.projection), grad_filter, pass.new_gradient(o.skip),
                            pass.new_gradient(o.initial.history)});
  } else {
    ops::modal_mixer_backward(program, pass.op, modal_problem(), checkpoints_, grad_y,
                              {grad_history, o.return_state ? grad_final_state.back() : Tensor{}},
                              {grad_x,
                               pass.new_gradient(o.projection),
                               {grad_filter, pass.new_gradient(o.residues)},
                               pass.new_gradient(o.skip),
                               {pass.new_gradient(o.initial.history), pass.new_gradient(o.initial.modes)}});
  }
  if (!grad_filter) return;
  const Tensor& slope = o.filter ? o.decay : filter_;  // -exp is its own derivative.
  pass.add_gradient(parameter,
                    slope ? ops::modulate(program, grad_filter, slope, parameter.dtype) : grad_filter);
}

void plan_hyena_mixer(Pass& pass, const HyenaMixerOptions& options, const Tensor& x) {
  Check(pass.op, "the input", x).present().wide().rank(3);
  HyenaMixer mixer(options);
  const Tensor y = ops::laid_out_like(pass.program, x, {x.size(0), x.size(1) / 3, x.size(2)});
  mixer.mix(pass, x, pass.wants_gradient(x), y);
  pass.add_result(y);
  for (const Tensor& part : mixer.final_state()) pass.add_result(part);
  pass.follower = [mixer, x](Pass& later, const BackwardArguments& given) {
    if (!mixer.differentiates()) return;
    const Tensor grad_x = later.wants_gradient(x) ? ops::laid_out_like(later.program, x, x.shape) : Tensor{};
    mixer.mix_backward(later, given.gradients.at(0), std::span(given.gradients).subspan(1), grad_x);
    later.add_gradient(x, grad_x);
  };
}

}  // namespace ng::layers

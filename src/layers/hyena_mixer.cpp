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

int64_t HyenaMixer::history() const {
  return options_.projection.cols() - 1 + (options_.filter ? options_.filter.cols() - 1 : 0);
}

// The ops would name their own arguments, which are not those of the layer.
void HyenaMixer::check(std::string_view op, const Tensor& x) const {
  const int64_t channels = x.size(1) / 3;
  const auto& [projection, filter, decay, log_rates, residues, skip, initial, return_state, sequence_first,
               ranks] = options_;
  ensure(!ranks || !(initial.history || return_state), "a sequence that ranks share has no state");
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
  Check(op, "initial_state[0]", initial.history).dtype(x.dtype).shape(x.shape.with_last(history()));
}

ops::B2bConv HyenaMixer::explicit_problem() const {
  return {x_, options_.projection, filter_, options_.skip, initial_.history};
}

ops::ModalMixer HyenaMixer::modal_problem() const {
  return {x_, options_.projection, {filter_, options_.residues}, options_.skip, initial_};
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
  initial_ = o.initial;
  Tensor result = y;
  chunks_ = HyenaChunks::of(pass, o.ranks, x);
  if (chunks_) {
    x_ = chunks_->folded_input(program, x);
    initial_.history = chunks_->fetch_halos(program, x_, history());
    result = chunks_->folded_output(program, y);
  }
  input_wants_gradient_ = input_wants_gradient;
  differentiates_ =
      input_wants_gradient || pass.wants_gradient(std::vector{o.projection, o.filter, o.log_rates, o.residues,
                                                              o.skip, o.initial.history, o.initial.modes});

  if (o.filter) {
    filter_ = o.decay ? ops::modulate(program, o.filter, o.decay, DType::kFloat32) : o.filter;
    const ops::B2bConv problem = explicit_problem();
    if (o.return_state) final_.history = program.temporary(x.dtype, problem.state_shape(pass.op));
    ops::b2b_conv(program, pass.op, problem, result, final_.history);
  } else {
    filter_ = ops::stable_log_poles(program, o.log_rates);
    if (chunks_) {
      const Tensor added = ops::modal_summary(program, pass.op, modal_problem());
      initial_.modes = chunks_->join_modes(program, filter_, added, false);
    }
    const ops::ModalMixer problem = modal_problem();
    if (o.return_state) final_ = ops::allocate_modal_state(program, problem);
    if (differentiates_) checkpoints_ = ops::allocate_modal_checkpoints(program, problem);
    ops::modal_mixer(program, pass.op, problem, result, final_, checkpoints_);
  }
  HyenaChunks::unfold(program, result, y);
  if (!differentiates_) return;
  for (const Tensor& tensor : {x_, o.projection, filter_, o.decay, o.residues, o.skip, initial_.history,
                               initial_.modes, checkpoints_})
    program.keep(tensor);
}

void HyenaMixer::mix_backward(Pass& pass, const Tensor& grad_y, std::span<const Tensor> grad_final_state,
                              const Tensor& grad_x) const {
  Program& program = pass.program;
  const HyenaMixerOptions& o = options_;
  const Tensor& parameter = o.filter ? o.filter : o.log_rates;
  const Tensor grad_filter =
      pass.wants_gradient(parameter) ? program.temporary(filter_.dtype, filter_.shape) : Tensor{};
  const Tensor upstream = chunks_ ? chunks_->folded_input(program, grad_y) : grad_y;
  const Tensor grad_input = chunks_ ? chunks_->folded_output(program, grad_x) : grad_x;
  const Tensor grad_halos =
      chunks_ && grad_x && initial_.history ? program.temporary(x_.dtype, initial_.history.shape) : Tensor{};
  const Tensor grad_history = chunks_ ? grad_halos : pass.new_gradient(o.initial.history);
  ops::ModalState grad_final{o.return_state ? grad_final_state.front() : Tensor{}};
  if (o.filter) {
    ops::b2b_conv_backward(
        program, pass.op, explicit_problem(), upstream, grad_final.history,
        {grad_input, pass.new_gradient(o.projection), grad_filter, pass.new_gradient(o.skip), grad_history});
  } else {
    if (o.return_state) grad_final.modes = grad_final_state.back();
    if (chunks_) {
      const Tensor added = ops::modal_summary(program, pass.op, modal_problem(), upstream);
      grad_final.modes = chunks_->join_modes(program, filter_, added, true);
    }
    ops::modal_mixer_backward(program, pass.op, modal_problem(), checkpoints_, upstream, grad_final,
                              {grad_input,
                               pass.new_gradient(o.projection),
                               {grad_filter, pass.new_gradient(o.residues)},
                               pass.new_gradient(o.skip),
                               {grad_history, pass.new_gradient(o.initial.modes)}});
  }
  if (chunks_) chunks_->return_halos(program, grad_halos, grad_input);
  HyenaChunks::unfold(program, grad_input, grad_x);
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

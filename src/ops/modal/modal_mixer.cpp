#include "ops/modal/modal_mixer.h"

#include <algorithm>

#include "core/checks.h"
#include "ops/conv/conv.h"
#include "ops/conv/filter.h"
#include "ops/conv/signal.h"
#include "ops/copy/copy.h"
#include "ops/modal/carry.h"
#include "ops/modal/modal_mixer_backends.h"

namespace ng::ops {
namespace {

int64_t channels_of(const ModalMixer& mixer) { return mixer.x.size(1) / 3; }
Dims output_shape(const ModalMixer& mixer) { return {mixer.x.size(0), channels_of(mixer), mixer.x.size(2)}; }
Dims history_shape(const ModalMixer& mixer) { return mixer.x.shape.with_last(mixer.projection.cols() - 1); }
Dims modes_shape(const ModalMixer& mixer) {
  return output_shape(mixer).with_last(mixer.modes.log_poles.cols());
}

void check_state(std::string_view op, std::string_view name, const ModalState& state,
                 const ModalMixer& mixer) {
  const auto check = [&](const char* member, const Tensor& tensor, DType dtype, const Dims& shape) {
    Check(op, format("{}'s {}", name, member), tensor).dtype(dtype).shape(shape);
  };
  check("history", state.history, mixer.x.dtype, history_shape(mixer));
  check("modes", state.modes, accumulator_of(mixer.x.dtype), modes_shape(mixer));
}

// With no samples, a state passes through, and so does its gradient.
void pass_state(Program& program, const ModalState& from, const ModalState& to) {
  for (const auto member : {&ModalState::history, &ModalState::modes}) {
    if (to.*member) from.*member ? copy(program, from.*member, to.*member) : fill_zero(program, to.*member);
  }
}

using Args = Arguments<ModalMixerParams>;

void bind_signal(Args& args, SignalRef& field, const Tensor& signal) {
  bind(args, field, signal);
  if (signal) args->alignment = std::min(args->alignment, signal.row_alignment());
}

void bind_input(Args& args, const UnitStride& layout, ModalStateRef& field, const ModalState& state) {
  bind(args, field.history, layout.input(state.history));
  bind(args, field.modes, layout.input(state.modes));
}

void bind_output(Args& args, UnitStride& layout, ModalStateRef& field, const ModalState& state) {
  bind(args, field.history, layout.output(state.history));
  bind(args, field.modes, layout.output(state.modes));
}

// The parameters that forward and backward share. `x` is laid out for the kernel, and `y` gives its shape.
Args arguments(const Target& target, const UnitStride& states, const ModalMixer& mixer, const Tensor& x,
               const Tensor& y) {
  const int64_t channels = y.size(1);
  const int64_t span = target.cuda ? choose_modal_span(target, y.rows(), y.cols()) : y.cols();
  Args args;
  args->extent = extent_of(y, mixer.projection ? mixer.projection.cols() - 1 : 0, 0, span);
  args->dtype = y.dtype;
  args->alignment = kVectorBytes;
  bind_signal(args, args->x, x);
  bind(args, args->projection, mixer.projection, 3 * channels);
  bind(args, args->modes, mixer.modes, channels);
  bind(args, args->skip, mixer.skip, channels);
  bind_input(args, states, args->initial, mixer.initial);
  return args;
}

Team team_for(const Program& program, const ModalMixer& mixer, bool backward) {
  return choose_modal_team(program.target(), mixer.x, mixer.modes.log_poles.cols(), backward);
}

void scan(Program& program, const ModalMixer& mixer, const Tensor& y, const ModalState& final,
          const Tensor& checkpoints) {
  Team team = team_for(program, mixer, false);
  UnitStride signals(program, team.axis());
  UnitStride states(program, 2);
  const Tensor x = signals.input(mixer.x);
  const Tensor result = signals.output(y);
  team.fit({x, result});
  Args args = arguments(program.target(), states, mixer, x, result);
  bind_signal(args, args->y, result);
  bind_output(args, states, args->final, final);
  args.bind(args->checkpoints, checkpoints);
  program.target().cuda ? modal_mixer_cuda(program, team, args, final.history || final.modes)
                        : program.call(args, modal_mixer_cpu);
  signals.finish();
  states.finish();
}

void scan_backward(Program& program, const ModalMixer& mixer, const Tensor& checkpoints, const Tensor& grad_y,
                   const ModalState& grad_final, const ModalMixerGradients& gradients) {
  const bool cuda = program.target().cuda;
  Team team = team_for(program, mixer, true);
  UnitStride signals(program, team.axis());
  UnitStride states(program, 2);
  const Tensor x = signals.input(mixer.x);
  const Tensor upstream = signals.input(grad_y);
  const Tensor grad_x = signals.output(gradients.x);
  team.fit({x, upstream, grad_x});
  Args args = arguments(program.target(), states, mixer, x, upstream);
  args.bind(args->checkpoints, checkpoints ? checkpoints : allocate_modal_checkpoints(program, mixer));
  if (cuda && !checkpoints) modal_checkpoints_cuda(program, team, args);

  // Not before: the sweep for checkpoints is a forward one, which may write to y if it is given one.
  bind_signal(args, args->y, upstream);
  bind_input(args, states, args->final, grad_final);
  bind_signal(args, args->grad_x, grad_x);
  bind_output(args, states, args->grad_initial, gradients.initial);
  const PartialSums projection(program, gradients.projection, mixer.x.size(1), args->extent);
  const ModePartialSums modes(program, gradients.modes, args->extent);
  const PartialSums skip(program, gradients.skip, grad_y.size(1), args->extent);
  projection.bind(args, args->grad_projection);
  modes.bind(args, args->grad_modes);
  skip.bind(args, args->grad_skip);
  cuda ? modal_mixer_backward_cuda(program, team, args, grad_final.history || grad_final.modes)
       : program.call(args, modal_mixer_backward_cpu);
  projection.finish(program);
  modes.finish(program);
  skip.finish(program);
  signals.finish();
  states.finish();
}

void summarise(Program& program, const ModalMixer& mixer, const Tensor& grad_y, const Tensor& added) {
  const bool backward = static_cast<bool>(grad_y);
  Team team = team_for(program, mixer, backward);
  const UnitStride signals(program, team.axis());
  const Tensor x = signals.input(mixer.x);
  const Tensor upstream = signals.input(grad_y);
  team.fit({x, upstream});
  Args args =
      arguments(program.target(), UnitStride(program, 2), mixer, x, x.slice(1, 0, channels_of(mixer)));
  bind_signal(args, args->y, upstream);
  if (!program.target().cuda) {
    bind(args, backward ? args->grad_initial.modes : args->final.modes, added);
    return program.call(args, modal_summary_cpu);
  }
  const ConvExtent extent = args->extent;
  const int64_t count = extent.spans.value;
  const Tensor spans = modal_summary_cuda(program, team, args, backward)
                           .view({added.size(0), added.size(1), count, added.size(2)})
                           .transposed(1, 2)
                           .transposed(0, 1);
  carry_modes(program, mixer.modes.log_poles, {},
              backward ? Stretches{spans.flipped(0), extent.span}
                       : Stretches{spans, extent.span, extent.length - (count - 1) * extent.span},
              added);
}

// A GPU's scan keeps the projection's taps in registers. More of them make a convolution of their own, in the
// accumulator type, so that nothing is rounded between the two.
class SeparateProjection {
 public:
  static bool is_needed(const Target& target, const ModalMixer& mixer) {
    return target.cuda && mixer.projection.cols() > kModalRun;
  }

  SeparateProjection(Program& program, std::string_view op, const ModalMixer& mixer)
      : program_(program),
        op_(op),
        mixer_(mixer),
        real_(accumulator_of(mixer.x.dtype)),
        conv_{.x = widened(mixer.x), .weight = mixer.projection, .state = widened(mixer.initial.history)},
        rest_{
            program.temporary(real_, mixer.x.shape), {}, mixer.modes, mixer.skip, {{}, mixer.initial.modes}} {
    causal_conv1d(program, op, conv_, rest_.x);
  }

  void forward(const Tensor& y, const ModalState& final, const Tensor& checkpoints) const {
    const Tensor wide_y = stand_in(y);
    scan(program_, rest_, wide_y, {{}, final.modes}, checkpoints);
    deliver(wide_y, y);
    copy_tail(program_, mixer_.initial.history, mixer_.x, final.history);
  }

  void summary(const Tensor& grad_y, const Tensor& added) const {
    summarise(program_, rest_, widened(grad_y), added);
  }

  void backward(const Tensor& checkpoints, const Tensor& grad_y, const ModalState& grad_final,
                const ModalMixerGradients& gradients) const {
    const Tensor grad_projected = program_.temporary(real_, mixer_.x.shape);
    scan_backward(program_, rest_, checkpoints, widened(grad_y), {{}, grad_final.modes},
                  {grad_projected, {}, gradients.modes, gradients.skip, {{}, gradients.initial.modes}});
    const ConvGradients wide{.x = stand_in(gradients.x),
                             .weight = gradients.projection,
                             .state = stand_in(gradients.initial.history)};
    causal_conv1d_backward(program_, op_, conv_, grad_projected, widened(grad_final.history), wide);
    deliver(wide.x, gradients.x);
    deliver(wide.state, gradients.initial.history);
  }

 private:
  Tensor widened(const Tensor& input) const { return cast(program_, input, real_); }

  Tensor stand_in(const Tensor& output) const {
    return !output || output.dtype == real_ ? output : program_.temporary(real_, output.shape);
  }

  void deliver(const Tensor& stand_in, const Tensor& output) const {
    if (stand_in.buffer != output.buffer) copy(program_, stand_in, output);
  }

  Program& program_;
  std::string_view op_;
  const ModalMixer& mixer_;
  DType real_;
  Conv conv_;
  ModalMixer rest_;
};

}  // namespace

void check_modal_mixer(std::string_view op, const ModalMixer& mixer) {
  const Tensor& x = mixer.x;
  check_signal(op, x);
  require(x.size(1) % 3 == 0,
          "{}: x has shape {}. Pass three channels for each of the result's: post-gate, pre-gate and value.",
          op, x.shape);
  check_filter(op, "projection_weight", mixer.projection, x, x.size(1));
  check_modes(op, mixer.modes, x);
  check_filter(op, "log_poles", mixer.modes.log_poles, x, channels_of(mixer));
  Check(op, "skip", mixer.skip).shape({channels_of(mixer)});
  check_parameter(op, "skip", mixer.skip, x);
  check_state(op, "the initial state", mixer.initial, mixer);
}

Tensor modal_input(Program& program, const ModalMixer& mixer) {
  return UnitStride(program, team_for(program, mixer, true).axis()).input(mixer.x);
}

ModalState allocate_modal_state(Program& program, const ModalMixer& mixer) {
  return {program.temporary(mixer.x.dtype, history_shape(mixer)),
          program.temporary(accumulator_of(mixer.x.dtype), modes_shape(mixer))};
}

Tensor allocate_modal_checkpoints(Program& program, const ModalMixer& mixer) {
  if (!program.target().cuda || mixer.x.numel() == 0) return {};
  return program.temporary(accumulator_of(mixer.x.dtype),
                           {modes_shape(mixer).product() * ceil_div(mixer.x.size(2), kModalTile)});
}

void modal_mixer(Program& program, std::string_view op, const ModalMixer& mixer, const Tensor& y,
                 const ModalState& final, const Tensor& checkpoints) {
  check_modal_mixer(op, mixer);
  Check(op, "y", y).present().dtype(mixer.x.dtype).shape(output_shape(mixer));
  check_state(op, "the final state", final, mixer);
  if (y.numel() == 0) return pass_state(program, mixer.initial, final);

  // The kernel for a few samples takes any number of taps.
  if (SeparateProjection::is_needed(program.target(), mixer) && y.cols() > kModalSteps)
    return SeparateProjection(program, op, mixer).forward(y, final, checkpoints);
  scan(program, mixer, y, final, checkpoints);
}

Tensor modal_summary(Program& program, std::string_view op, const ModalMixer& mixer, const Tensor& grad_y) {
  check_modal_mixer(op, mixer);
  Check(op, "grad_y", grad_y).dtype(mixer.x.dtype).shape(output_shape(mixer));
  Tensor added = program.temporary(accumulator_of(mixer.x.dtype), modes_shape(mixer));
  if (mixer.x.numel() == 0) {
    fill_zero(program, added);
  } else if (SeparateProjection::is_needed(program.target(), mixer)) {
    SeparateProjection(program, op, mixer).summary(grad_y, added);
  } else {
    summarise(program, mixer, grad_y, added);
  }
  return added;
}

void modal_mixer_backward(Program& program, std::string_view op, const ModalMixer& mixer,
                          const Tensor& checkpoints, const Tensor& grad_y, const ModalState& grad_final,
                          const ModalMixerGradients& gradients) {
  check_modal_mixer(op, mixer);
  Check(op, "grad_y", grad_y).present().dtype(mixer.x.dtype).shape(output_shape(mixer));
  check_state(op, "the gradient of the final state", grad_final, mixer);
  check_gradient(op, "x", gradients.x, mixer.x);
  check_gradient(op, "projection_weight", gradients.projection, mixer.projection);
  check_gradients(op, gradients.modes, mixer.modes);
  check_gradient(op, "skip", gradients.skip, mixer.skip);
  check_gradient(op, "initial_history", gradients.initial.history, mixer.initial.history);
  check_gradient(op, "initial_modes", gradients.initial.modes, mixer.initial.modes);
  if (grad_y.numel() == 0) {
    fill_each_with_zero(
        program, {gradients.projection, gradients.modes.log_poles, gradients.modes.residues, gradients.skip});
    return pass_state(program, grad_final, gradients.initial);
  }

  if (SeparateProjection::is_needed(program.target(), mixer))
    return SeparateProjection(program, op, mixer).backward(checkpoints, grad_y, grad_final, gradients);
  scan_backward(program, mixer, checkpoints, grad_y, grad_final, gradients);
}

}  // namespace ng::ops

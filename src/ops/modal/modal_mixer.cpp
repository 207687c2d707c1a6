#include "ops/modal/modal_mixer.h"

#include <utility>

#include "core/checks.h"
#include "ops/conv/filter.h"
#include "ops/copy/copy.h"
#include "ops/modal/modal_mixer_backends.h"

namespace ng::ops {
namespace {

int64_t channels_of(const ModalMixer& mixer) { return mixer.x.size(1) / 3; }
Dims output_shape(const ModalMixer& mixer) { return {mixer.x.size(0), channels_of(mixer), mixer.x.size(2)}; }
Dims history_shape(const ModalMixer& mixer) { return mixer.x.shape.with_last(mixer.projection.cols() - 1); }
Dims modes_shape(const ModalMixer& mixer) {
  return output_shape(mixer).with_last(mixer.modes.log_poles.cols());
}

void check_state(std::string_view op, std::string_view name, const ModalState& state, const ModalMixer& mixer,
                 bool written) {
  const auto check = [&](const char* member, const Tensor& tensor, DType dtype, const Dims& shape) {
    const std::string full_name = format("{}'s {}", name, member);
    Check(op, full_name, tensor).dtype(dtype).shape(shape);
    if (written) Check(op, full_name, tensor).writable();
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

// Hands the kernels the caller's tensors, or copies of those that lie in a way that they cannot take.
class Operands {
 public:
  Operands(Program& program, const ModalMixer& mixer) : program_(program) {
    args->batch = mixer.x.size(0);
    args->channels = channels_of(mixer);
    args->length = mixer.x.size(2);
    args->taps = mixer.projection.cols();
    args->dtype = mixer.x.dtype;
    read(args->x, mixer.x);
    bind_parameter(args, args->projection, mixer.projection, mixer.x.size(1));
    bind_modes(args, args->modes, mixer.modes, args->channels);
    bind_parameter(args, args->skip, mixer.skip, args->channels);
    read(args->initial, mixer.initial);
    args->segments = 1;
    if (program.target().cuda) cut_into_segments(program.target(), *args);
  }

  void read(ModalSignal& field, const Tensor& signal) {
    bind(field, signal.has_contiguous_rows() ? signal : dense(program_, signal));
  }

  void read(ModalStateRef& field, const ModalState& state) {
    args.bind(field.history, dense(program_, state.history));
    args.bind(field.modes, dense(program_, state.modes));
  }

  void write(ModalSignal& field, const Tensor& signal) {
    if (signal) bind(field, signal.has_contiguous_rows() ? signal : stage(signal));
  }

  void write(ModalStateRef& field, const ModalState& state) {
    for (const auto& [pointer, tensor] :
         {std::pair{&field.history, state.history}, {&field.modes, state.modes}}) {
      if (tensor) args.bind(*pointer, tensor.is_contiguous() ? tensor : stage(tensor));
    }
  }

  // After the kernels, moves what they wrote to where the caller wants it.
  void deliver() {
    for (const auto& [staged, destination] : staged_) copy(program_, staged, destination);
  }

  Arguments<ModalMixerParams> args;

 private:
  void bind(ModalSignal& field, const Tensor& signal) {
    field = {nullptr, signal.stride(0), signal.stride(1)};
    args.bind(field.data, signal);
  }

  Tensor stage(const Tensor& destination) {
    return staged_.emplace_back(program_.temporary(destination.dtype, destination.shape), destination).first;
  }

  Program& program_;
  std::vector<std::pair<Tensor, Tensor>> staged_;
};

}  // namespace

void check_modal_mixer(std::string_view op, const ModalMixer& mixer) {
  const Tensor& x = mixer.x;
  Check(op, "x", x).present().real().rank(3);
  require(x.size(1) % 3 == 0,
          "{}: x has shape {}. Pass three channels for each of the result's: post-gate, pre-gate and value.",
          op, x.shape);
  check_filter(op, "projection_weight", mixer.projection, x, x.size(1));
  check_modes(op, mixer.modes, x);
  check_filter(op, "log_poles", mixer.modes.log_poles, x, channels_of(mixer));
  Check(op, "skip", mixer.skip).shape({channels_of(mixer)});
  check_parameter(op, "skip", mixer.skip, x);
  check_state(op, "the initial state", mixer.initial, mixer, false);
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
  Check(op, "y", y).present().dtype(mixer.x.dtype).shape(output_shape(mixer)).writable();
  check_state(op, "the final state", final, mixer, true);
  if (y.numel() == 0) return pass_state(program, mixer.initial, final);

  Operands operands(program, mixer);
  Arguments<ModalMixerParams>& args = operands.args;
  operands.write(args->y, y);
  operands.write(args->final, final);
  args.bind(args->checkpoints, checkpoints);
  program.target().cuda ? modal_mixer_cuda(program, args, true) : program.call(args, modal_mixer_cpu);
  operands.deliver();
}

void modal_mixer_backward(Program& program, std::string_view op, const ModalMixer& mixer,
                          const Tensor& checkpoints, const Tensor& grad_y, const ModalState& grad_final,
                          const ModalMixerGradients& gradients) {
  check_modal_mixer(op, mixer);
  Check(op, "grad_y", grad_y).present().dtype(mixer.x.dtype).shape(output_shape(mixer));
  check_state(op, "the gradient of the final state", grad_final, mixer, false);
  Check(op, "grad_x", gradients.x).like(mixer.x).writable();
  Check(op, "grad_projection_weight", gradients.projection).like(mixer.projection).writable();
  check_gradients(op, gradients.modes, mixer.modes);
  if (gradients.skip) Check(op, "skip", mixer.skip).present();
  Check(op, "grad_skip", gradients.skip).like(mixer.skip).writable();
  check_state(op, "the gradient of the initial state", gradients.initial, mixer, true);
  if (grad_y.numel() == 0) {
    for (const Tensor& gradient :
         {gradients.projection, gradients.modes.log_poles, gradients.modes.residues, gradients.skip}) {
      if (gradient) fill_zero(program, gradient);
    }
    return pass_state(program, grad_final, gradients.initial);
  }

  Operands operands(program, mixer);
  Arguments<ModalMixerParams>& args = operands.args;
  if (program.target().cuda) {
    args.bind(args->checkpoints, checkpoints ? checkpoints : allocate_modal_checkpoints(program, mixer));
    if (!checkpoints) modal_mixer_cuda(program, args, false);
  }
  operands.read(args->grad_y, grad_y);
  operands.read(args->grad_final, grad_final);
  operands.write(args->grad_x, gradients.x);
  operands.write(args->grad_initial, gradients.initial);
  const auto shares = [&](void*& field, int64_t channels, int64_t cols, const Tensor& gradient) {
    const Tensor tensor =
        program.temporary(accumulator_of(mixer.x.dtype), {args->batch * args->segments, channels, cols});
    args.bind(field, tensor);
    return GradientShares{tensor, gradient};
  };
  const std::vector<GradientShares> parameters{
      shares(args->projection_shares, 3 * args->channels, args->taps, gradients.projection),
      shares(args->log_pole_shares, args->channels, args->modes.count, gradients.modes.log_poles),
      shares(args->residue_shares, args->channels, args->modes.count, gradients.modes.residues),
      shares(args->skip_shares, args->channels, 1, gradients.skip)};
  program.target().cuda ? modal_mixer_backward_cuda(program, args)
                        : program.call(args, modal_mixer_backward_cpu);
  sum_gradients(program, parameters);
  operands.deliver();
}

}  // namespace ng::ops

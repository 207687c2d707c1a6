#include "ops/copy/copy.h"
#include "ops/modal/implicit_filter.h"
#include "ops/modal/modal_mixer.h"
#include "plans.h"

namespace ng {
namespace {

using namespace ops;
using enum DType;

constexpr const char* kOp = "compile_kernels";

Modes make_modes(Program& program, DType dtype, int64_t count) {
  const Tensor tensor = program.temporary(accumulator_of(dtype), {1, count});
  return {tensor, tensor};
}

void plan_mixer(Program& program, DType dtype, int64_t length, int64_t taps, int64_t modes, bool backward) {
  const ModalMixer mixer{program.temporary(dtype, {1, 3, length}), program.temporary(dtype, {3, taps}),
                         make_modes(program, dtype, modes)};
  const Tensor y = program.temporary(dtype, {1, 1, length});
  // The usual width goes without a final state.
  const ModalState state = taps == 3 ? ModalState{} : allocate_modal_state(program, mixer);
  if (!backward) return modal_mixer(program, kOp, mixer, y, state);
  modal_mixer_backward(program, kOp, mixer, allocate_modal_checkpoints(program, mixer), y, state,
                       {.modes = mixer.modes});
}

// An odd number of channels, which move one by one.
void plan_team(Program& program) {
  const ModalMixer mixer{program.temporary(kBFloat16, {1, 512, 27}).transposed(),
                         program.temporary(kBFloat16, {1, 3}), make_modes(program, kBFloat16, 16)};
  const Tensor y = program.temporary(kBFloat16, {1, 512, 9}).transposed();
  modal_mixer(program, kOp, mixer, y, {});
  modal_mixer_backward(program, kOp, mixer, allocate_modal_checkpoints(program, mixer), y, {},
                       {.x = mixer.x});
}

void plan_summary(Program& program, DType dtype, bool backward) {
  const ModalMixer mixer{program.temporary(dtype, {1, 3, 512}), program.temporary(dtype, {3, 3}),
                         make_modes(program, dtype, 16)};
  modal_summary(program, kOp, mixer, backward ? program.temporary(dtype, {1, 1, 512}) : Tensor{});
}

void plan_transpose(Program& program, DType from, DType to, int64_t side) {
  dense(program, program.temporary(from, {side, side}).transposed(), to);
}

void plan_modal(Program& program) {
  plan_mixer(program, kFloat16, 8194, 3, 32, false);
  plan_mixer(program, kFloat64, 512, 1, 16, false);
  plan_mixer(program, kFloat32, 1, 3, 16, false);
  plan_mixer(program, kBFloat16, 512, 3, 16, true);
  plan_mixer(program, kFloat32, 8192, 2, 16, true);
  plan_team(program);
  plan_summary(program, kBFloat16, false);
  plan_summary(program, kFloat32, true);

  implicit_filter(program, kOp, make_modes(program, kBFloat16, 16), program.temporary(kBFloat16, {1, 8}));
  const Modes modes = make_modes(program, kFloat64, 16);
  implicit_filter_backward(program, kOp, modes, program.temporary(kFloat64, {1, 8}), modes);

  plan_transpose(program, kBFloat16, kBFloat16, 16);
  plan_transpose(program, kInt64, kInt64, 9);
  plan_transpose(program, kFloat32, kE4M3, 16);
}

const KernelPlans kModal("modal", plan_modal);

}  // namespace
}  // namespace ng

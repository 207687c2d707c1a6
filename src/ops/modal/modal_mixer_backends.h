#pragma once

#include "ops/modal/modal_mixer_params.h"
#include "runtime/program.h"

namespace ng::ops {

void modal_mixer_cpu(const ModalMixerParams& p);
void modal_mixer_backward_cpu(const ModalMixerParams& p);

// Sets the segments.
void cut_into_segments(const Target& target, ModalMixerParams& p);
// Without `output`, this finds only states.
void modal_mixer_cuda(Program& program, Arguments<ModalMixerParams> args, bool output);
void modal_mixer_backward_cuda(Program& program, Arguments<ModalMixerParams> args);

}  // namespace ng::ops

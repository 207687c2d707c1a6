#pragma once

#include "ops/conv/team.h"
#include "ops/modal/modal_mixer_params.h"
#include "runtime/program.h"

namespace ng::ops {

void modal_mixer_cpu(const ModalMixerParams& p);
void modal_mixer_backward_cpu(const ModalMixerParams& p);
// It writes the final modes, or the gradient of the initial ones if it has that of y.
void modal_summary_cpu(const ModalMixerParams& p);

Team choose_modal_team(const Target& target, const Tensor& x, int64_t modes, bool backward);
// The samples to a span.
int64_t choose_modal_span(const Target& target, int64_t rows, int64_t length);
// `with_final` says whether any of the final state, or of its gradient, is present.
void modal_mixer_cuda(Program& program, const Team& team, Arguments<ModalMixerParams> args, bool with_final);
// The forward pass, for its checkpoints alone.
void modal_checkpoints_cuda(Program& program, const Team& team, Arguments<ModalMixerParams> args);
// Returns what each span adds, as [batch * channels * spans, 1, modes].
Tensor modal_summary_cuda(Program& program, const Team& team, Arguments<ModalMixerParams> args,
                          bool backward);
void modal_mixer_backward_cuda(Program& program, const Team& team, Arguments<ModalMixerParams> args,
                               bool with_final);

}  // namespace ng::ops

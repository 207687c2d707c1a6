// The passes of the ops on modal filters.
#pragma once

#include "layers/pass.h"
#include "ops/conv/filter.h"
#include "ops/modal/modal_mixer.h"

namespace ng::layers {

// The mixer's projection is in `order`. The results are y and, if asked for, the two members of the state.
void plan_modal_mixer(Pass& pass, ops::ModalMixer mixer, ops::TapOrder order, bool return_state);

void plan_implicit_filter(Pass& pass, const ops::Modes& modes, int64_t length);

}  // namespace ng::layers

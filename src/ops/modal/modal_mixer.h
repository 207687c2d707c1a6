// The long Hyena mixer, as a scan over the modes of its filter. For channel d:
//
//   p_i  = projection[3d + i] convolved with x[3d + i],  i = 0, 1, 2
//   u    = p_1 * p_2
//   s[t] = exp(log_poles[d]) * s[t - 1] + u[t]           one for each mode
//   y    = p_0 * (sum of residues[d] * s + skip[d] * u)
//
// Signals may have any strides. Those whose time axis is contiguous are read and written where they lie.
#pragma once

#include <string_view>

#include "ops/modal/modes.h"

namespace ng::ops {

// All that a sequence's past leaves to its future. An absent member is zero if read, and unwanted if written.
struct ModalState {
  Tensor history;  // [batch, 3 * channels, taps - 1], like x: its last samples, oldest first.
  Tensor modes;    // [batch, channels, modes], in the accumulator type: s at the last sample.
};

struct ModalMixer {
  Tensor x;           // [batch, 3 * channels, length]
  Tensor projection;  // [groups, taps], in FIR order.
  Modes modes;
  Tensor skip;  // [channels], or absent.
  ModalState initial;
};

// Each is like the member of ModalMixer of its name, or absent if it is not wanted.
struct ModalMixerGradients {
  Tensor x;
  Tensor projection;
  Modes modes;
  Tensor skip;
  ModalState initial;
};

// The ops check their arguments. This is for a caller that needs their shapes first.
void check_modal_mixer(std::string_view op, const ModalMixer& mixer);

// x in a layout that both directions take as it lies: itself, or a transposing copy.
Tensor modal_input(Program& program, const ModalMixer& mixer);
// Temporaries for the final state.
ModalState allocate_modal_state(Program& program, const ModalMixer& mixer);
// A temporary for the modes' values at every 512th sample, which spare backward a sweep over x. It is absent
// where backward has no use for them.
Tensor allocate_modal_checkpoints(Program& program, const ModalMixer& mixer);

// y is [batch, channels, length], like x.
void modal_mixer(Program& program, std::string_view op, const ModalMixer& mixer, const Tensor& y,
                 const ModalState& final = {}, const Tensor& checkpoints = {});

// What the samples add to the final modes; or, given the gradient of y, to that of the initial ones. Neither
// reads the initial modes, so pieces of a sequence can find theirs side by side (see carry.h).
Tensor modal_summary(Program& program, std::string_view op, const ModalMixer& mixer,
                     const Tensor& grad_y = {});

// Reads all of `mixer`. `checkpoints` are those that forward wrote, or absent.
void modal_mixer_backward(Program& program, std::string_view op, const ModalMixer& mixer,
                          const Tensor& checkpoints, const Tensor& grad_y, const ModalState& grad_final,
                          const ModalMixerGradients& gradients);

}  // namespace ng::ops

#pragma once

#include "ops/modal/modes_params.h"

namespace ng {

// On a GPU, a warp takes a tile of a row at a time, and each of its lanes two runs of samples.
inline constexpr int kModalRun = 8;
inline constexpr int kModalTile = 512;
// Tensor cores take the modes in sets.
inline constexpr int kModalSet = 16;
// The kernel for a few samples.
inline constexpr int kModalSteps = 8;
inline constexpr int kModalStepThreads = 128;
inline constexpr int kModalStepTeam = 4;

struct ModalStateRef {
  SignalRef history;
  SignalRef modes;
};

// The last axis of every signal and state is contiguous.
struct ModalMixerParams {
  ConvExtent extent;  // Of y. A GPU cuts a row into spans of whole tiles, which run side by side.
  DType dtype;
  int64_t alignment;  // In bytes: that of every row of x, y and their gradients.
  SignalRef x;
  FilterRef projection;  // If it is absent, x has been projected already.
  ModesRef modes;
  FilterRef skip;
  ModalStateRef initial;
  SignalRef y;          // The result, or in a backward pass its gradient.
  ModalStateRef final;  // Likewise.

  // A GPU's own.
  void* checkpoints;  // [batch, channels, tiles, modes]: the state before each tile.
  void* seams;        // [batch, channels, spans, modes]: what each span starts from.
  void* scratch;      // [batch, channels, spans, 2, modes], for a backward pass.

  SignalRef grad_x;
  ModalStateRef grad_initial;
  PartialsRef grad_projection;
  ModePartialsRef grad_modes;
  PartialsRef grad_skip;

  NG_PORTABLE int64_t rows() const { return extent.batch * extent.channels.value; }
  NG_PORTABLE int64_t tiles() const { return ceil_div(extent.length, kModalTile); }
};

}  // namespace ng

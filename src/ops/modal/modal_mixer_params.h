#pragma once

#include "ops/conv/team_params.h"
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

// What a team's shared memory needs at most: four rows for each warp, and its tables for that many sets of
// modes.
NG_PORTABLE constexpr int64_t modal_team_bytes(int64_t warps, int64_t width, int64_t sets, bool backward) {
  constexpr int64_t kRowBytes = 128 + 2 * kModalTile;
  const int64_t tables = 1920 + 2560 * sets + (backward ? 96 + 2240 * sets : 0);
  return panel_bytes(3 * warps, kRowBytes, width, kModalRun + kModalTile) +
         panel_bytes(warps, kRowBytes, width, kModalTile) + warps * tables;
}

struct ModalStateRef {
  SignalRef history;
  SignalRef modes;
};

// The last axis of every state is contiguous, and that of every signal unless a team takes them channel-last.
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

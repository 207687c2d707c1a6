#pragma once

#include "ops/modal/modes_params.h"

namespace ng {

// On a GPU, a warp takes a tile of a row at a time, and each of its lanes two runs of samples.
inline constexpr int kModalRun = 8;
inline constexpr int kModalTile = 512;
// Tensor cores take the modes in sets.
inline constexpr int kModalSet = 16;
// The kernel for a few samples.
inline constexpr int kModalStepThreads = 128;
inline constexpr int kModalStepTeam = 4;

// [batch, channels, length], with contiguous time. A null `data` means that it is absent.
struct ModalSignal {
  void* data;
  int64_t batch_stride;
  int64_t channel_stride;

  template <class T>
  NG_PORTABLE T* row(int64_t batch, int64_t channel) const {
    return static_cast<T*>(data) + batch * batch_stride + channel * channel_stride;
  }
};

// The members of a ModalState, each contiguous or null.
struct ModalStateRef {
  void* history;
  void* modes;
};

struct ModalMixerParams {
  int64_t batch;
  int64_t channels;
  int64_t length;
  int64_t taps;
  DType dtype;
  ModalSignal x;
  ParameterRef projection;
  ModesRef modes;
  ParameterRef skip;
  ModalStateRef initial;

  // A GPU cuts each row into segments that run side by side.
  int64_t segments;
  int64_t segment_tiles;
  void* seams;        // [batch, channels, segments, modes]: what each segment starts from.
  void* checkpoints;  // [batch, channels, tiles, modes]: the state before each tile.

  // Forward.
  ModalSignal y;
  ModalStateRef final;

  // Backward. Shares of the parameters' gradients are [batch * segments, channels (times 3), columns].
  ModalSignal grad_y;
  ModalStateRef grad_final;
  ModalSignal grad_x;
  ModalStateRef grad_initial;
  void* projection_shares;
  void* log_pole_shares;
  void* residue_shares;
  void* skip_shares;

  NG_PORTABLE int64_t tiles() const { return ceil_div(length, kModalTile); }
};

}  // namespace ng

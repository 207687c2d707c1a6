// The modal mixer's forward pass over a few samples, as in decoding.
//
// Algorithm: four lanes share the modes of a row, and run the recurrence as it is written.
// Traffic: the state, read once and written once, is nearly all of it.
// Limits: none, but each sample costs about 25 times what it does in a tile.
#include "ops/modal/modal_mixer_params.h"
#include "ops/modal/values.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kModalStepThreads)
    modal_mixer_steps(const __grid_constant__ ModalMixerParams p) {
  using R = Real<T>;
  static_assert(kModalStepTeam >= 3, "a lane takes each projection");
  const int64_t rows = p.batch * p.channels;
  const int64_t team = (int64_t{blockIdx.x} * kModalStepThreads + threadIdx.x) / kModalStepTeam;
  const int member = threadIdx.x % kModalStepTeam;
  // A team without a row still takes part in the shuffles.
  const bool works = team < rows;
  const int64_t row = min(team, rows - 1);
  const int64_t batch = row / p.channels;
  const int64_t channel = row - batch * p.channels;
  const bool projects = works && member < 3;
  const int modes = works ? p.modes.count : 0;
  const int past = p.taps - 1;

  const T* x = p.x.row<T>(batch, 3 * channel + member);
  const int64_t history = (3 * row + member) * past;
  const auto sample = [&](int t) {
    if (t >= 0) return x[t];
    return p.initial.history == nullptr ? T{} : static_cast<const T*>(p.initial.history)[history + past + t];
  };
  const auto of_row = [&](void* data) {
    return data == nullptr ? nullptr : static_cast<R*>(data) + row * modes;
  };
  const R* state = of_row(p.initial.modes);
  R* const next_state = of_row(p.final.modes != nullptr ? p.final.modes : p.seams);
  R* const checkpoint = of_row(p.checkpoints);
  const R skip = p.skip.data == nullptr ? 0 : p.skip.of_channel<R>(channel, 0);

  for (int t = 0; t < p.length; ++t, state = next_state) {
    R projected = 0;
    for (int j = 0; projects && j <= past; ++j) {
      const T value = sample(t - j);
      projected += p.projection.of_channel<R>(3 * channel + member, j) * load_real<T>(&value, 0);
    }
    const R u = __shfl_sync(kWholeWarp, projected, 1, kModalStepTeam) *
                __shfl_sync(kWholeWarp, projected, 2, kModalStepTeam);
    R z = 0;
    for (int m = member; m < modes; m += kModalStepTeam) {
      const R before = state == nullptr ? 0 : state[m];
      const R s = Decay<R>(p.modes.log_pole<R>(channel, m), 1)(before, u);
      z += p.modes.residue<R>(channel, m) * s;
      next_state[m] = s;
      if (t == 0 && checkpoint != nullptr) checkpoint[m] = before;
    }
    z = warp_reduce<Sum, kModalStepTeam>(z) + skip * u;
    if (works && member == 0 && p.y.data != nullptr)
      store_real<T>(p.y.row<T>(batch, channel), t, projected * z);
  }
  if (!projects || p.final.history == nullptr) return;
  for (int k = 0; k < past; ++k) static_cast<T*>(p.final.history)[history + k] = sample(p.length - past + k);
}

}  // namespace ng

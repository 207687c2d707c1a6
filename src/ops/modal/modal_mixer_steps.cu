// The modal mixer's forward pass over a few samples, as in decoding.
//
// Algorithm: four lanes share the modes of a row, and run the recurrence as it is written.
// Traffic: the state, read once and written once, is nearly all of it.
// Limits: none, but every sample finds the poles anew.
#include "ops/modal/modal_mixer_params.h"
#include "ops/modal/values.cuh"

namespace ng {

template <class T>
__global__ void __launch_bounds__(kModalStepThreads)
    modal_mixer_steps(const __grid_constant__ ModalMixerParams p) {
  using R = Real<T>;
  static_assert(kModalStepTeam >= 3, "a lane takes each projection");
  const int64_t team = (int64_t{blockIdx.x} * kModalStepThreads + threadIdx.x) / kModalStepTeam;
  const int member = threadIdx.x % kModalStepTeam;
  // A team without a row still takes part in the shuffles.
  const bool works = team < p.rows();
  const int row = works ? team : 0;
  const int batch = p.extent.channels.quotient(row);
  const int channel = p.extent.channels.remainder(row);
  const bool projects = works && member < 3;
  const int modes = works ? p.modes.count() : 0;
  const int length = p.extent.length;
  const int past = p.extent.history;

  const T* x = p.x.at<T>(batch, 3 * channel + member);
  const T* history = p.initial.history.at<T>(batch, 3 * channel + member);
  const auto sample = [&](int t) { return t >= 0 ? x[t] : history == nullptr ? T{} : history[past + t]; };
  const int64_t first_mode = int64_t{row} * modes;
  const R* state = p.initial.modes.at<R>(batch, channel);
  R* const next_state = p.final.modes.data != nullptr ? p.final.modes.at<R>(batch, channel)
                                                      : static_cast<R*>(p.seams) + first_mode;
  const R skip = p.skip.at<R>(channel);

#pragma unroll 1
  for (int t = 0; t < length; ++t, state = next_state) {
    R projected = 0;
#pragma unroll 1
    for (int j = 0; projects && j <= past; ++j) {
      const T value = sample(t - j);
      const R tap = p.projection.data == nullptr ? 1 : p.projection.at<R>(3 * channel + member, j);
      projected += tap * load_real<T>(&value, 0);
    }
    const R u = __shfl_sync(kWholeWarp, projected, 1, kModalStepTeam) *
                __shfl_sync(kWholeWarp, projected, 2, kModalStepTeam);
    R z = 0;
#pragma unroll 2
    for (int m = member; m < modes; m += kModalStepTeam) {
      const R before = state == nullptr ? 0 : state[m];
      const R s = Decay<R>(p.modes.log_pole<R>(channel, m), 1)(before, u);
      z += p.modes.residue<R>(channel, m) * s;
      next_state[m] = s;
      if (t == 0 && p.checkpoints != nullptr) static_cast<R*>(p.checkpoints)[first_mode + m] = before;
    }
    z = warp_reduce<Sum, kModalStepTeam>(z) + skip * u;
    if (works && member == 0 && p.y.data != nullptr)
      store_real<T>(p.y.at<T>(batch, channel), t, projected * z);
  }
  if (!projects || p.final.history.data == nullptr) return;
#pragma unroll 1
  for (int k = 0; k < past; ++k)
    p.final.history.at<T>(batch, 3 * channel + member)[k] = sample(length - past + k);
}

}  // namespace ng

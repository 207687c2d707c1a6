// Turns what each segment adds to the modes, or to their gradient, into what each segment starts from.
//
// Algorithm: a warp takes one mode of one row, and scans 32 segments at a time, in FP64.
#include "ops/modal/modal_mixer_params.h"
#include "ops/modal/values.cuh"

namespace ng {

template <class R, bool kBackward>
__global__ void __launch_bounds__(kWarpSize) chain_seams(const __grid_constant__ ModalMixerParams p) {
  const uint32_t modes = p.modes.count;
  const uint32_t row = blockIdx.x / modes;
  const double log_pole = p.modes.log_pole<R>(row % static_cast<uint32_t>(p.channels), blockIdx.x % modes);
  const R* given = static_cast<const R*>(kBackward ? p.grad_final.modes : p.initial.modes);
  const double at_end = given == nullptr ? 0 : given[blockIdx.x];
  const double over_segment = power(log_pole, p.segment_tiles * kModalTile);

  double carried = 0;
  for (int first = 0; first < p.segments; first += kWarpSize) {
    const int position = first + lane();
    const int64_t segment = kBackward ? p.segments - 1 - position : position;
    R* seam = static_cast<R*>(p.seams) + (row * p.segments + segment) * modes + blockIdx.x % modes;
    double sum = position == 0 && !kBackward ? at_end : position > 0 && position < p.segments ? *seam : 0.0;
    if (first > 0 && lane() == 0) sum += over_segment * carried;
    double decay = over_segment;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2, decay *= decay) {
      const double earlier = from_earlier_lane<false>(sum, distance);
      if (lane() >= distance) sum += decay * earlier;
    }
    carried = __shfl_sync(kWholeWarp, sum, kWarpSize - 1);
    if (position >= p.segments) continue;
    // A segment that reaches the last tile meets the gradient of the final modes there.
    const int64_t to_end = p.length - ((segment + 1) * p.segment_tiles + 1) * kModalTile;
    if (kBackward && at_end != 0 && to_end > 0) sum += at_end * power(log_pole, to_end);
    *seam = static_cast<R>(sum);
  }
}

}  // namespace ng

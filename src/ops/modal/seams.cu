// Turns what each span adds to the modes, or to their gradient, into what each span starts from.
//
// Algorithm: a warp takes one mode of one row, and scans 32 spans at a time, in FP64.
#include "ops/modal/modal_mixer_params.h"
#include "ops/modal/values.cuh"

namespace ng {

template <class R, bool kBackward>
__global__ void __launch_bounds__(kWarpSize) chain_seams(const __grid_constant__ ModalMixerParams p) {
  const ConvExtent& extent = p.extent;
  const int spans = extent.spans.value;
  const int row = blockIdx.x / p.modes.count();
  const int mode = blockIdx.x % p.modes.count();
  const int channel = extent.channels.remainder(row);
  const double log_pole = p.modes.log_pole<R>(channel, mode);
  const double over_span = power(log_pole, extent.span);
  const SignalRef& given = kBackward ? p.final.modes : p.initial.modes;
  const double at_edge =
      given.data == nullptr ? 0 : given.at<R>(extent.channels.quotient(row), channel)[mode];

  double carried = 0;
  for (int first = 0; first < spans; first += kWarpSize) {
    const int position = first + lane();
    const int64_t span = kBackward ? spans - 1 - position : position;
    R* seam = static_cast<R*>(p.seams) + (int64_t{row} * spans + span) * p.modes.count() + mode;
    double sum = position > 0 && position < spans ? *seam : 0.0;
    if (position == 0 && !kBackward) sum = at_edge;
    if (first > 0 && lane() == 0) sum += over_span * carried;
    double decay = over_span;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2, decay *= decay) {
      const double earlier = from_earlier_lane<false>(sum, distance);
      if (lane() >= distance) sum += decay * earlier;
    }
    carried = __shfl_sync(kWholeWarp, sum, kWarpSize - 1);
    if (position >= spans) continue;
    // A span that starts its walk in the last tile meets the gradient of the final modes there.
    const int64_t to_end = extent.length - (span + 1) * extent.span - kModalTile;
    if (kBackward && at_edge != 0 && to_end > 0) sum += at_edge * power(log_pole, to_end);
    *seam = static_cast<R>(sum);
  }
}

}  // namespace ng

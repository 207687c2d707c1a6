// The modal mixer's forward pass.
//
// Algorithm: a warp walks a segment of one row, tile by tile, while it fetches the next. It projects and
//   gates in registers, and leaves the long convolution to a scanner, which carries the modes in FP32 or
//   FP64.
// Traffic: x is read once and y written once. A row of several segments first has a sweep over two thirds of
//   x, which finds what each segment adds to the modes.
// Limits: 8 taps at most. No block depends on another, and no atomics are used.
#include "ops/modal/segment.cuh"

namespace ng {

enum class Sweep {
  kSummary,  // Starts each segment from zero, and leaves its last state at the next one's seam.
  kStates,   // Writes only checkpoints.
  kOutput,
};

// A scanner would go on to the end of the tile, and the decay that this adds cannot be undone.
template <class Segment, class R>
__device__ void end_early(const ModalMixerParams& p, const Segment& segment, int count, const R* state,
                          const Samples<R>& u) {
#pragma unroll 1
  for (int m = 0; m < p.modes.count; ++m) {
    const R log_pole = p.modes.log_pole<R>(segment.channel, m);
    R sum = 0;
    Segment::weigh_from_end(log_pole, count, [&](int k, int, R weight) { sum += weight * u[k]; });
    sum = warp_reduce<Sum>(sum);
    if (lane() == m % kWarpSize)
      segment.modes_in(p.final.modes)[m] = Decay<R>(log_pole, count)(state[m], sum);
  }
}

template <class Scanner, int kTaps, Sweep kSweep>
__global__ void __launch_bounds__(kWarpSize, Scanner::resident_warps(false))
    modal_mixer(const __grid_constant__ ModalMixerParams p) {
  using Segment = Segment<Scanner, kTaps>;
  using R = typename Segment::R;
  constexpr bool kSummary = kSweep == Sweep::kSummary;
  constexpr bool kOutput = kSweep == Sweep::kOutput;
  __shared__ typename Scanner::Shared shared;

  const Segment segment(p);
  const bool last_segment = segment.end == segment.tiles;
  if (kSummary && last_segment) return;
  R* const seam = segment.seam(segment.index + kSummary);
  Scanner scanner(p, segment.channel, shared, seam);
  segment.copy_modes(scanner.carry(), kSummary         ? nullptr
                                      : p.segments > 1 ? seam
                                                       : segment.modes_in(p.initial.modes));

  const auto visit = [&](int tile, auto* rows) {
    const Samples<R> u = segment.project(rows, 1) * segment.project(rows, 2);
    if (!kSummary) segment.copy_modes(segment.checkpoint(tile), scanner.carry());
    if (kOutput && tile + 1 == segment.tiles) {
      const int count = segment.count(tile);
      if (p.final.modes != nullptr && count < kModalTile) end_early(p, segment, count, scanner.carry(), u);
      if (p.final.history != nullptr && lane() < Segment::kPast) {
#pragma unroll
        for (int i = 0; i < 3; ++i)
          segment.history(p.final, i)[lane()] = rows[i].sample(count - Segment::kPast + lane());
      }
    }
    const Samples<R> z = scanner.template advance<kOutput>(u);
    if constexpr (kOutput) {
      Segment::write(rows[0], segment.project(rows, 0) * z);
      segment.template flush<1>(rows, p.y, tile);
    }
  };
  for_each_tile<kOutput ? kPostGate | kProduct : kProduct, 1>(segment, segment.begin,
                                                              segment.end - segment.begin, visit);

  if (kSummary) segment.copy_modes(seam, scanner.carry());
  if (kOutput && last_segment && p.length % kModalTile == 0)
    segment.copy_modes(segment.modes_in(p.final.modes), scanner.carry());
}

}  // namespace ng

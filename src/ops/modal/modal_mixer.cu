// The modal mixer's forward pass.
//
// Algorithm: a warp walks a span of one row, tile by tile, while it fetches the next. It projects and
//   gates in registers, and leaves the long convolution to a scanner, which carries the modes in FP32 or
//   FP64.
// Traffic: x is read once and y written once. A row of several spans first has a sweep over two thirds of
//   x, which finds what each span adds to the modes.
// Limits: 8 taps at most. No block depends on another, and no atomics are used.
#include "ops/modal/tiles.cuh"

namespace ng {

enum class Sweep {
  kSummary,  // Starts each span from zero, and leaves its last state at the next one's seam.
  kStates,   // Writes only checkpoints.
  kOutput,
  kOutputAndState,
};

template <class Tiles, Sweep kSweep>
__global__ void __launch_bounds__(Tiles::Span::Team::kThreads, resident_blocks<typename Tiles::Span>(false))
    modal_mixer(const __grid_constant__ ModalMixerParams p) {
  using Span = typename Tiles::Span;
  using Team = typename Span::Team;
  using Scanner = typename Span::Scanner;
  using R = typename Span::R;
  constexpr bool kSummary = kSweep == Sweep::kSummary;
  constexpr bool kFinal = kSweep == Sweep::kOutputAndState;
  constexpr bool kOutput = kSweep == Sweep::kOutput || kFinal;
  static_assert(has_room<Span, SweepMemory<Tiles>>(false));
  auto& shared = Team::template shared<&SweepMemory<Tiles>::scanners>()[Team::warp()];

  const Span span(p);
  const bool last_span = span.end == span.tiles;
  if (kSummary && last_span) return;
  R* const seam = span.seam(span.index + kSummary);
  Scanner scanner(p, span.channel, shared, seam);
  const R* const start = p.extent.spans.value > 1 ? seam : span.modes(p.initial);
  span.copy_modes(scanner.carry(), kSummary ? nullptr : start);

  const Tiles tiles(p, span);
  const auto visit = [&](int tile, auto rows) {
    const Samples<R> u = span.project(rows, 1) * span.project(rows, 2);
    if (!kSummary) span.copy_modes(span.checkpoint(tile), scanner.carry());
    if (kFinal && tile + 1 == span.tiles) {
      const int count = span.count(tile);
      if (p.final.modes.data != nullptr && count < kModalTile)
        span.end_early(count, scanner.carry(), u, span.modes(p.final));
      if (p.final.history.data != nullptr && lane() < Span::kPast) {
#pragma unroll
        for (int i = 0; i < 3; ++i)
          span.history(p.final, i)[lane()] = rows[i].sample(count - Span::kPast + lane());
      }
    }
    const Samples<R> z = scanner.template advance<kOutput>(u);
    if constexpr (kOutput) {
      Span::write(rows[Tiles::kResultRow], span.project(rows, 0) * z);
      tiles.store_result(rows, tile);
    }
  };
  tiles.template for_each<kOutput ? kPostGate | kProduct : kProduct, 1>(span.begin, span.end - span.begin,
                                                                        visit);

  if (kSummary) span.copy_modes(seam, scanner.carry());
  if (kFinal && last_span && p.extent.length % kModalTile == 0)
    span.copy_modes(span.modes(p.final), scanner.carry());
}

}  // namespace ng

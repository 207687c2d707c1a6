// What each span of a row adds to the modes at its end, or to their gradient at its start.
//
// Algorithm: the walk of the mixer's own kernels, from zero and with no output. The result goes to the span's
//   seam.
// Traffic: forward reads two thirds of x. Backward reads the other third, and the gradient of y.
// Limits: 8 taps at most.
#include "ops/modal/tiles.cuh"

namespace ng {

template <class Tiles, bool kBackward>
__global__ void __launch_bounds__(Tiles::Span::Team::kThreads, resident_blocks<typename Tiles::Span>(false))
    modal_summary(const __grid_constant__ ModalMixerParams p) {
  using Span = typename Tiles::Span;
  using Team = typename Span::Team;
  static_assert(has_room<Span, SweepMemory<Tiles>>(kBackward));
  auto& shared = Team::template shared<&SweepMemory<Tiles>::scanners>()[Team::warp()];

  const Span span(p);
  auto* const seam = span.seam(span.index);
  typename Span::Scanner scanner(p, span.channel, shared, seam);
  span.copy_modes(scanner.carry(), nullptr);

  const Tiles tiles(p, span);
  const int count = span.end - span.begin;
  if constexpr (kBackward) {
    tiles.template for_each<kPostGate | kGradient, -1>(span.end - 1, count, [&](int, auto rows) {
      scanner.retreat(Span::read(rows[3]) * span.project(rows, 0));
    });
  } else {
    tiles.template for_each<kProduct, 1>(span.begin, count, [&](int tile, auto rows) {
      const auto u = span.project(rows, 1) * span.project(rows, 2);
      if (span.count(tile) < kModalTile) {
        span.end_early(span.count(tile), scanner.carry(), u, scanner.carry());
      } else {
        scanner.template advance<false>(u);
      }
    });
  }
  span.copy_modes(seam, scanner.carry());
}

}  // namespace ng

// The modal mixer's backward pass.
//
// Algorithm: a warp walks a span from its end, and carries the gradient of the modes. In each tile it
//   repeats the forward pass from a checkpoint, so nothing as large as y is saved. The gradient of x at a
//   span's end depends on the samples that follow, so the warp starts one tile beyond it.
// Traffic: x and the gradient of y are read once, and the gradient of x is written once. A row of several
//   spans first has a sweep over half of the inputs.
// Limits: 8 taps at most. Each warp writes its own share of the parameters' gradients: no atomics.
#include "ops/modal/tiles.cuh"

namespace ng {

// The backward pass of the three projections.
template <class Tiles>
class ProjectionGradient {
  using Span = typename Tiles::Span;
  using Rows = typename Tiles::Rows;
  using Scanner = typename Span::Scanner;
  using T = typename Span::T;
  using R = Real<T>;
  static constexpr int kTaps = Span::kTaps;
  static constexpr int kPast = Span::kPast;

 public:
  // Lane 0 keeps the first gradients of the tile that was done last here, since registers are short.
  using Shared = Vector<R, kPast + (kPast == 0)>[3];

  __device__ ProjectionGradient(const ModalMixerParams& p, const Span& span, Shared& shared)
      : p_(p), span_(span), beyond_(shared) {
    if (lane() == 0) beyond_[0] = beyond_[1] = beyond_[2] = {};
  }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < 3; ++i) grad_taps_[i] = {};
  }

  // Adds to the gradient of projection i's taps.
  __device__ void correlate(Rows rows, int i, const Samples<R>& grad) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto x = Span::window(rows[i], r);
#pragma unroll
      for (int e = 0; e < kModalRun; ++e) {
#pragma unroll
        for (int j = 0; j < kTaps; ++j) grad_taps_[i][j] += grad[r * kModalRun + e] * x[kPast + e - j];
      }
    }
  }

  // Replaces x_i by its gradient.
  __device__ void spread(Rows rows, int i, const Samples<R>& grad) {
    Vector<R, 2> next[kTaps];
#pragma unroll
    for (int e = 0; e < kPast; ++e) {
      R first = grad[e];
      if (lane() == 0) {
        first = beyond_[i][e];
        beyond_[i][e] = grad[e];
      }
      next[e] = Scanner::from_next_runs(first, grad[kModalRun + e]);
    }
    Samples<R> grad_x;
#pragma unroll
    for (int k = 0; k < 2 * kModalRun; ++k) {
      grad_x[k] = span_.taps[i][0] * grad[k];
#pragma unroll
      for (int j = 1; j < kTaps; ++j) {
        const int e = k % kModalRun + j;
        grad_x[k] += span_.taps[i][j] * (e < kModalRun ? grad[k + j] : next[e - kModalRun][k / kModalRun]);
      }
    }
    Span::write(rows[i], grad_x);
  }

  // The final history is a copy of the last samples of x.
  __device__ void add_final_history(Rows rows, int tile) const {
    const int64_t index = p_.extent.length - kPast + lane() - int64_t{tile} * kModalTile;
    __syncwarp();
    if (lane() >= kPast || index < 0 || index >= kModalTile) return;
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
      T* sample = &rows[i].sample(index);
      store_real<T>(sample, 0, load_real<T>(sample, 0) + load_real<T>(span_.history(p_.final, i), lane()));
    }
  }

  __device__ void finish() const {
    R own = 0;
#pragma unroll
    for (int k = 0; k < 3 * kTaps; ++k) {
      const R sum = warp_reduce<Sum>(grad_taps_[k / kTaps][k % kTaps]);
      if (lane() == k) own = sum;
    }
    if (lane() < 3 * kTaps)
      p_.grad_projection.put(span_.part(), 3 * span_.channel + lane() / kTaps, lane() % kTaps, own);
    if (span_.index > 0 || p_.grad_initial.history.data == nullptr || lane() > 0) return;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
#pragma unroll
      for (int k = 0; k < kPast; ++k) {
        const bool outlasts_x = p_.final.history.data != nullptr && k >= p_.extent.length;
        R sum = outlasts_x ? load_real<T>(span_.history(p_.final, i), k - p_.extent.length) : 0;
#pragma unroll
        for (int e = 0; e <= k; ++e) sum += span_.taps[i][kPast - k + e] * beyond_[i][e];
        store_real<T>(span_.history(p_.grad_initial, i), k, sum);
      }
    }
  }

 private:
  const ModalMixerParams& p_;
  const Span& span_;
  Vector<R, kTaps> grad_taps_[3] = {};
  Shared& beyond_;
};

// Takes the gradient of the final modes through the last tile: to u, to the state before the tile, and to the
// log poles.
template <class Span, class R>
__device__ void add_final_modes(const ModalMixerParams& p, const Span& span, const Samples<R>& u,
                                Samples<R>& grad_u, R* grad_state, R* grad_log_poles) {
  const int tile = span.tiles - 1;
  const int count = span.count(tile);
  __syncwarp();
#pragma unroll 1
  for (int m = 0; m < p.modes.count(); ++m) {
    const R grad = span.modes(p.final)[m];
    if (grad == 0) continue;
    const R log_pole = p.modes.log_pole<R>(span.channel, m);
    R moment = 0;
    Span::weigh_from_end(log_pole, count, [&](int k, int lag, R weight) {
      grad_u[k] += grad * weight;
      moment += lag * weight * u[k];
    });
    moment = warp_reduce<Sum>(moment);
    if (lane() != m % kWarpSize) continue;
    const Decay<R> decay(log_pole, count);
    grad_log_poles[m] += grad * decay(count * span.checkpoint(tile)[m], moment);
    grad_state[m] = decay(grad, grad_state[m]);
  }
}

// kFinal says whether the final state has a gradient. Without it the loop is a fifth shorter.
template <class Tiles, bool kFinal>
__global__ void __launch_bounds__(Tiles::Span::Team::kThreads, resident_blocks<typename Tiles::Span>(true))
    modal_mixer_backward(const __grid_constant__ ModalMixerParams p) {
  using Span = typename Tiles::Span;
  using Team = typename Span::Team;
  using Scanner = typename Span::Scanner;
  using R = typename Span::R;
  struct Memory : SweepMemory<Tiles> {
    typename Scanner::Gradient::Shared modes[Team::kWarps];
    typename ProjectionGradient<Tiles>::Shared projections[Team::kWarps];
  };
  static_assert(has_room<Span, Memory>(true));

  const Span span(p);
  const int first = min(span.end, span.tiles - 1);

  Scanner scanner(p, span.channel, Team::template shared<&Memory::scanners>()[Team::warp()],
                  span.seam(span.index));
  typename Scanner::Gradient modes(scanner, Team::template shared<&Memory::modes>()[Team::warp()],
                                   span.scratch());
  ProjectionGradient<Tiles> projections(p, span, Team::template shared<&Memory::projections>()[Team::warp()]);
  span.copy_modes(scanner.carry(), p.extent.spans.value > 1 ? span.seam(span.index) : nullptr);
  modes.expect(span.checkpoint(first));

  const Tiles tiles(p, span);
  const auto visit = [&](int tile, auto rows) {
    // The tile beyond the span leaves nothing in the sums.
    if (tile + 1 >= span.end) {
      span.copy_modes(modes.log_poles(), nullptr);
      span.copy_modes(modes.residues(), nullptr);
      modes.clear();
      projections.clear();
    }
    const auto find_u = [&] { return span.project(rows, 1) * span.project(rows, 2); };
    const auto through_post_gate = [&](const Samples<R>& z) {
      const Samples<R> grad = Span::read(rows[3]) * z;
      projections.correlate(rows, 0, grad);
      projections.spread(rows, 0, grad);
    };
    const Samples<R> u = find_u();
    const Samples<R> grad_z = Span::read(rows[3]) * span.project(rows, 0);
    Samples<R> grad_u = modes.differentiate(u, grad_z, span.checkpoint(max(tile - 1, 0)), through_post_gate);

    // Projecting again costs less than the registers that would have held the projections.
    if (kFinal && tile + 1 == span.tiles && p.final.modes.data != nullptr)
      add_final_modes(p, span, find_u(), grad_u, scanner.carry(), modes.log_poles());
    const Samples<R> grad_pre_gate = grad_u * span.project(rows, 2);
    const Samples<R> grad_value = grad_u * span.project(rows, 1);
    projections.correlate(rows, 1, grad_pre_gate);
    projections.correlate(rows, 2, grad_value);
    projections.spread(rows, 1, grad_pre_gate);
    projections.spread(rows, 2, grad_value);

    if (tile == span.end || p.grad_x.data == nullptr) return;
    if (kFinal && tile + 2 >= span.tiles && p.final.history.data != nullptr)
      projections.add_final_history(rows, tile);
    tiles.store_gradient(rows, tile);
  };
  tiles.template for_each<kPostGate | kProduct | kGradient, -1>(first, first + 1 - span.begin, visit);

  if (span.index == 0) span.copy_modes(span.modes(p.grad_initial), scanner.carry());
  projections.finish();
  const R grad_skip = modes.finish();
  if (lane() == 0) p.grad_skip.put(span.part(), span.channel, 0, grad_skip);
#pragma unroll 1
  for (int m = lane(); m < p.modes.count(); m += kWarpSize)
    p.grad_modes.put(span.part(), span.channel, m, modes.log_poles()[m], modes.residues()[m]);
}

// Leaves, at the seam of the span before, what the tiles between the two spans' starts add to the
// gradient of the modes.
template <class Tiles>
__global__ void __launch_bounds__(Tiles::Span::Team::kThreads, resident_blocks<typename Tiles::Span>(false))
    modal_mixer_backward_summary(const __grid_constant__ ModalMixerParams p) {
  using Span = typename Tiles::Span;
  using Team = typename Span::Team;
  using Scanner = typename Span::Scanner;
  auto& shared = Team::template shared<&SweepMemory<Tiles>::scanners>()[Team::warp()];

  const Span span(p);
  if (span.index == 0) return;
  auto* const seam = span.seam(span.index - 1);
  Scanner scanner(p, span.channel, shared, seam);
  span.copy_modes(scanner.carry(), nullptr);
  const int first = min(span.end, span.tiles - 1);
  Tiles(p, span).template for_each<kPostGate | kGradient, -1>(first, first - span.begin, [&](int, auto rows) {
    scanner.retreat(Span::read(rows[3]) * span.project(rows, 0));
  });
  span.copy_modes(seam, scanner.carry());
}

}  // namespace ng

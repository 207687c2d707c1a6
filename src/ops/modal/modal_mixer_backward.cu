// The modal mixer's backward pass.
//
// Algorithm: a warp walks a segment from its end, and carries the gradient of the modes. In each tile it
//   repeats the forward pass from a checkpoint, so nothing as large as y is saved. The gradient of x at a
//   segment's end depends on the samples that follow, so the warp starts one tile beyond it.
// Traffic: x and the gradient of y are read once, and the gradient of x is written once. A row of several
//   segments first has a sweep over half of the inputs.
// Limits: 8 taps at most. Each warp writes its own share of the parameters' gradients: no atomics.
#include "ops/modal/segment.cuh"

namespace ng {

// The backward pass of the three projections.
template <class Scanner, int kTaps>
class ProjectionGradient {
  using Segment = ng::Segment<Scanner, kTaps>;
  using T = typename Segment::T;
  using R = Real<T>;
  static constexpr int kPast = Segment::kPast;

 public:
  // Lane 0 keeps the first gradients of the tile that was done last here, since registers are short.
  using Shared = Values<R, kPast + (kPast == 0)>[3];

  __device__ ProjectionGradient(const ModalMixerParams& p, const Segment& segment, Shared& shared)
      : p_(p), segment_(segment), beyond_(shared) {
    if (lane() == 0) beyond_[0] = beyond_[1] = beyond_[2] = {};
  }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < 3; ++i) grad_taps_[i] = {};
  }

  // Adds to the gradient of projection i's taps.
  __device__ void correlate(TileRow<T>* rows, int i, const Samples<R>& grad) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto x = Segment::window(rows[i], r);
#pragma unroll
      for (int e = 0; e < kModalRun; ++e) {
#pragma unroll
        for (int j = 0; j < kTaps; ++j) grad_taps_[i][j] += grad[r * kModalRun + e] * x[kPast + e - j];
      }
    }
  }

  // Replaces x_i by its gradient.
  __device__ void spread(TileRow<T>* rows, int i, const Samples<R>& grad) {
    Values<R, 2> next[kTaps];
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
      grad_x[k] = segment_.taps[i][0] * grad[k];
#pragma unroll
      for (int j = 1; j < kTaps; ++j) {
        const int e = k % kModalRun + j;
        grad_x[k] += segment_.taps[i][j] * (e < kModalRun ? grad[k + j] : next[e - kModalRun][k / kModalRun]);
      }
    }
    Segment::write(rows[i], grad_x);
  }

  // The final history is a copy of the last samples of x.
  __device__ void add_final_history(TileRow<T>* rows, int tile) const {
    const int64_t index = p_.length - kPast + lane() - int64_t{tile} * kModalTile;
    __syncwarp();
    if (lane() >= kPast || index < 0 || index >= kModalTile) return;
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
      T* sample = &rows[i].sample(index);
      store_real<T>(sample, 0,
                    load_real<T>(sample, 0) + load_real<T>(segment_.history(p_.grad_final, i), lane()));
    }
  }

  __device__ void finish(int64_t share) const {
    R* shares = static_cast<R*>(p_.projection_shares) + share * 3 * kTaps;
#pragma unroll
    for (int k = 0; k < 3 * kTaps; ++k) {
      const R sum = warp_reduce<Sum>(grad_taps_[k / kTaps][k % kTaps]);
      if (lane() == 0) shares[k] = sum;
    }
    if (segment_.index > 0 || p_.grad_initial.history == nullptr || lane() > 0) return;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
#pragma unroll
      for (int k = 0; k < kPast; ++k) {
        const bool outlasts_x = p_.grad_final.history != nullptr && k >= p_.length;
        R sum = outlasts_x ? load_real<T>(segment_.history(p_.grad_final, i), k - p_.length) : 0;
#pragma unroll
        for (int e = 0; e <= k; ++e) sum += segment_.taps[i][kPast - k + e] * beyond_[i][e];
        store_real<T>(segment_.history(p_.grad_initial, i), k, sum);
      }
    }
  }

 private:
  const ModalMixerParams& p_;
  const Segment& segment_;
  Values<R, kTaps> grad_taps_[3] = {};
  Shared& beyond_;
};

// Takes the gradient of the final modes through the last tile: to u, to the state before the tile, and to the
// log poles.
template <class Segment, class R>
__device__ void add_final_modes(const ModalMixerParams& p, const Segment& segment, const Samples<R>& u,
                                Samples<R>& grad_u, R* grad_state, R* grad_log_poles) {
  const int tile = segment.tiles - 1;
  const int count = segment.count(tile);
  __syncwarp();
#pragma unroll 1
  for (int m = 0; m < p.modes.count; ++m) {
    const R grad = segment.modes_in(p.grad_final.modes)[m];
    if (grad == 0) continue;
    const R log_pole = p.modes.log_pole<R>(segment.channel, m);
    R moment = 0;
    Segment::weigh_from_end(log_pole, count, [&](int k, int lag, R weight) {
      grad_u[k] += grad * weight;
      moment += lag * weight * u[k];
    });
    moment = warp_reduce<Sum>(moment);
    if (lane() != m % kWarpSize) continue;
    const Decay<R> decay(log_pole, count);
    grad_log_poles[m] += grad * decay(count * segment.checkpoint(tile)[m], moment);
    grad_state[m] = decay(grad, grad_state[m]);
  }
}

template <class Scanner, int kTaps>
__global__ void __launch_bounds__(kWarpSize, Scanner::resident_warps(true))
    modal_mixer_backward(const __grid_constant__ ModalMixerParams p) {
  using Segment = Segment<Scanner, kTaps>;
  using R = typename Segment::R;
  __shared__ typename Scanner::Shared shared;
  __shared__ typename Scanner::Gradient::Shared gradient_shared;
  __shared__ typename ProjectionGradient<Scanner, kTaps>::Shared projection_shared;

  const Segment segment(p);
  const int64_t share = (segment.batch * p.segments + segment.index) * p.channels + segment.channel;
  R* const grad_log_poles = static_cast<R*>(p.log_pole_shares) + share * p.modes.count;
  R* const grad_residues = static_cast<R*>(p.residue_shares) + share * p.modes.count;
  const int first = min(segment.end, segment.tiles - 1);

  Scanner scanner(p, segment.channel, shared, segment.seam(segment.index));
  typename Scanner::Gradient modes(scanner, gradient_shared, grad_log_poles, grad_residues);
  ProjectionGradient<Scanner, kTaps> projections(p, segment, projection_shared);
  segment.copy_modes(scanner.carry(), p.segments > 1 ? segment.seam(segment.index) : nullptr);
  modes.expect(segment.checkpoint(first));

  const auto visit = [&](int tile, auto* rows) {
    // The tile beyond the segment leaves nothing in the sums.
    if (tile + 1 >= segment.end) {
      segment.copy_modes(grad_log_poles, nullptr);
      segment.copy_modes(grad_residues, nullptr);
      modes.clear();
      projections.clear();
    }
    Samples<R> grad_u = modes.differentiate(segment.project(rows, 1) * segment.project(rows, 2),
                                            Segment::read(rows[3]) * segment.project(rows, 0),
                                            segment.checkpoint(max(tile - 1, 0)), [&](const Samples<R>& z) {
                                              const Samples<R> grad = Segment::read(rows[3]) * z;
                                              projections.correlate(rows, 0, grad);
                                              projections.spread(rows, 0, grad);
                                            });

    // Projecting again costs less than the registers that would have held these.
    if (tile + 1 == segment.tiles && p.grad_final.modes != nullptr) {
      add_final_modes(p, segment, segment.project(rows, 1) * segment.project(rows, 2), grad_u,
                      scanner.carry(), grad_log_poles);
    }
    const Samples<R> grad_pre_gate = grad_u * segment.project(rows, 2);
    const Samples<R> grad_value = grad_u * segment.project(rows, 1);
    projections.correlate(rows, 1, grad_pre_gate);
    projections.correlate(rows, 2, grad_value);
    projections.spread(rows, 1, grad_pre_gate);
    projections.spread(rows, 2, grad_value);

    if (tile == segment.end || p.grad_x.data == nullptr) return;
    if (tile + 2 >= segment.tiles && p.grad_final.history != nullptr)
      projections.add_final_history(rows, tile);
    segment.template flush<3>(rows, p.grad_x, tile);
  };
  for_each_tile<kPostGate | kProduct | kGradient, -1>(segment, first, first + 1 - segment.begin, visit);

  if (segment.index == 0) segment.copy_modes(segment.modes_in(p.grad_initial.modes), scanner.carry());
  projections.finish(share);
  const R grad_skip = modes.finish();
  if (lane() == 0) static_cast<R*>(p.skip_shares)[share] = grad_skip;
}

// Leaves, at the seam of the segment before, what the tiles between the two segments' starts add to the
// gradient of the modes.
template <class Scanner, int kTaps>
__global__ void __launch_bounds__(kWarpSize, Scanner::resident_warps(false))
    modal_mixer_backward_summary(const __grid_constant__ ModalMixerParams p) {
  using Segment = Segment<Scanner, kTaps>;
  __shared__ typename Scanner::Shared shared;

  const Segment segment(p);
  if (segment.index == 0) return;
  auto* const seam = segment.seam(segment.index - 1);
  Scanner scanner(p, segment.channel, shared, seam);
  segment.copy_modes(scanner.carry(), nullptr);
  const int first = min(segment.end, segment.tiles - 1);
  for_each_tile<kPostGate | kGradient, -1>(segment, first, first - segment.begin, [&](int, auto* rows) {
    scanner.retreat(Segment::read(rows[3]) * segment.project(rows, 0));
  });
  segment.copy_modes(seam, scanner.carry());
}

}  // namespace ng

// The short and medium Hyena mixers, each direction in one kernel.
//
// Algorithm: a warp copies a tile of one triple of rows to shared memory. Lanes project and gate their runs
//   in registers, and the mixer is applied through Toeplitz or Sliding. Backward recomputes all of that, and
//   so forward saves nothing. The skip is added to the mixer's first tap. In FP16, each tile of the mixer's
//   input and of its result's gradient has a scale.
// Traffic: forward reads x and writes y; backward reads x and grad_y, and writes grad_x. Halos come from L2.
// Limits: unit stride in time, or for a team of warps over channels; up to 32 projection taps and 256 mixer
//   taps.
#include "ops/conv/short_filter.cuh"
#include "ops/conv/sliding.cuh"
#include "ops/conv/strips.cuh"
#include "ops/conv/toeplitz.cuh"

namespace ng {

// The three projections of a channel, and their inputs.
template <class Team, class T, int kProjectionTaps, int kTaps, int kAfter>
class Triple {
 public:
  using Projection = ShortFilter<Real<T>, kProjectionTaps>;
  using Shared =
      Strips<Team, T, RunStrip<T, Projection::kHalo, kAfter>, RunStrip<T, Projection::kHalo + kTaps>, 3>;

  Projection projections[3];

  __device__ Triple(const B2bParams& p, const Span& span, int64_t horizon, Shared& x)
      : p_(p), span_(span), horizon_(horizon), x_(x) {}

  // The first of the three.
  __device__ Row<T> row(const StatefulRef& signal) const {
    return {signal, p_.extent, span_.batch, 3 * span_.channel, horizon_};
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < 3; ++i) projections[i].load(p_.projection, 3 * span_.channel + i);
  }

  __device__ void prefetch(int64_t start) const { x_.prefetch(row(p_.x), start); }
  // Forward has more registers to spare.
  __device__ void fetch(int64_t start) { x_.template fetch<kAfter == 0 ? 64 : 32>(row(p_.x), start); }

  __device__ void add_state(int64_t start) {
    x_.mine().add_state(row(p_.x), start);
#pragma unroll
    for (int i = 1; i < 3; ++i) x_.other(i).add_state(row(p_.x).following(i), start);
  }

  __device__ auto gate(int index, int step) const { return projections[0].apply(x_.mine(), index, step); }
  __device__ auto key(int index, int step) const { return projections[1].apply(x_.other(1), index, step); }
  __device__ auto value(int index, int step) const { return projections[2].apply(x_.other(2), index, step); }

  // The samples from `start` on that matter. Steps past them are left out.
  __device__ int live(int64_t start) const {
    return static_cast<int>(min(horizon_ - start, int64_t{kTile<T> + kAfter}));
  }

  // The mixer's input, for the tile and the taps before it.
  __device__ void multiply(Strip<T, kTaps>& u, Scale<T>& scale, int live) const {
    const int index = kRun * lane() - kTaps;
    scale.fit([&](auto scaled) {
#pragma unroll(kProjectionTaps <= 4 ? 5 : 1)
      for (int step = 0; step * kStep < kTaps + kTile<T>; ++step) {
        if (index + step * kStep >= kTile<T>) break;
        u.write(
            index, step,
            step * kStep - kTaps < live ? scaled(key(index, step) * value(index, step)) : RunOf<Real<T>>{});
      }
    });
  }

 private:
  const B2bParams& p_;
  const Span& span_;
  int64_t horizon_;
  Shared& x_;
};

// Replaces a strip's tile by its convolution, and returns what a 1 in that stands for.
template <bool kFuture, class Mixer, class Signal, class T>
__device__ Real<T> mix(const Mixer& mixer, Signal& signal, const Scale<T>& scale) {
  none unpacked;
  typename Mixer::Sums sums{};
  mixer.template add<kFuture>(sums, signal, unpacked);
  __syncwarp();
  mixer.write(sums, signal, unpacked, [](Real<T> sum) { return sum / Scale<T>::kLimit; });
  return mixer.unit() * Scale<T>::kLimit * scale.unit();
}

// A lone warp leaves its registers to the compiler. A multiprocessor has 16 warps of teams.
template <class Team>
inline constexpr int kResidentTeams = Team::kAlone ? 0 : 16 / Team::kWarps;

// In a team's memory the mixer's taps lie under u, since Toeplitz needs them only while it loads.
template <template <class, int, bool> class Method, class T, int kProjectionTaps, int kTaps, class Team>
__global__ void __launch_bounds__(Team::kThreads, kResidentTeams<Team>)
    b2b(const __grid_constant__ B2bParams p) {
  using Inputs = Triple<Team, T, kProjectionTaps, kTaps, 0>;
  using Mixer = Method<T, kTaps, false>;
  struct Memory {
    typename Inputs::Shared x;
    union {
      Strips<Team, T, Strip<T, kTaps>> u;  // Then its convolution, and then the result.
      typename Mixer::Shared mixers[Team::kWarps];
    };
  };
  static_assert(Team::kAlone ||
                sizeof(Memory) == b2b_team_bytes(Team::kWarps, Team::kWidth, kProjectionTaps, kTaps, false));
  auto& results = Team::template shared<&Memory::u>();
  auto& u = results.mine();

  const Span span = Span::in<Team>(p.extent);
  const Row<T> y_row{p.y, p.extent, span.batch, span.channel};
  Inputs inputs(p, span, p.extent.length, Team::template shared<&Memory::x>());
  // Only a lone warp's fetch goes on behind other work.
  Team::kAlone ? inputs.fetch(span.begin) : inputs.prefetch(span.begin);
  inputs.load();
  Mixer mixer(Team::template shared<&Memory::mixers>()[Team::warp()]);
  mixer.load(p.mixer, span.channel, 0, p.skip.at<Real<T>>(span.channel));
  Scale<T> u_scale;

  for (int64_t start = span.begin; start < span.end; start += kTile<T>) {
    const bool more = start + kTile<T> < span.end;
    if (!Team::kAlone) inputs.fetch(start);
    if (more) inputs.prefetch(start + kTile<T>);
    finish_team_fetches<Team>();
    inputs.add_state(start);
    const int live = inputs.live(start);
    inputs.multiply(u, u_scale, live);
    __syncwarp();
    const Real<T> unit = mix<false>(mixer, u, u_scale);
    __syncwarp();
#pragma unroll(kProjectionTaps <= 4 ? 4 : 1)
    for (int step = 0; step < kTile<T> / kStep; ++step) {
      if (step * kStep >= live) break;
      u.write(kRun * lane(), step, inputs.gate(kRun * lane(), step) * (u.read(kRun * lane(), step) * unit));
    }
    __syncwarp();
    if (Team::kAlone && more) inputs.fetch(start + kTile<T>);
    results.store(y_row, start);
  }
}

template <template <class, int, bool> class Method, class T, int kProjectionTaps, int kTaps, class Team>
__global__ void __launch_bounds__(Team::kThreads, kResidentTeams<Team>)
    b2b_backward(const __grid_constant__ B2bParams p) {
  using R = Real<T>;
  using Inputs = Triple<Team, T, kProjectionTaps, kTaps, kTaps>;
  using Mixer = Method<T, kTaps, false>;
  struct Memory {
    typename Inputs::Shared x;  // Then its gradient.
    Strips<Team, T, RunStrip<T, 0, kTaps>> grad_y;
    union {
      Strip<T, kTaps> u[Team::kWarps];  // Then its convolution.
      typename Mixer::Shared mixers[Team::kWarps];
    };
    Strip<T, 0, kTaps> grad_mix[Team::kWarps];  // That convolution's gradient, and then that of u.
  };
  static_assert(Team::kAlone ||
                sizeof(Memory) == b2b_team_bytes(Team::kWarps, Team::kWidth, kProjectionTaps, kTaps, true));
  auto& x = Team::template shared<&Memory::x>();
  auto& upstream = Team::template shared<&Memory::grad_y>();
  auto& grad_y = upstream.mine();
  auto& u = Team::template shared<&Memory::u>()[Team::warp()];
  auto& grad_mix = Team::template shared<&Memory::grad_mix>()[Team::warp()];

  const Span span = Span::in<Team>(p.extent);
  const int64_t horizon = span.horizon(p.extent, Inputs::Projection::kHalo + kTaps);
  const Row<T> grad_y_row{p.y, p.extent, span.batch, span.channel, horizon};
  Inputs inputs(p, span, horizon, x);
  const auto prefetch = [&](int64_t start) {
    if (Team::kAlone || start < span.begin) return;
    inputs.prefetch(start);
    upstream.prefetch(grad_y_row, start);
  };
  prefetch(last_tile<T>(horizon));
  inputs.load();
  Mixer mixer(Team::template shared<&Memory::mixers>()[Team::warp()]);
  mixer.load(p.mixer, span.channel, 0, p.skip.at<R>(span.channel));
  // Each tile's share of the mixer's gradient is folded at once if it has a scale, or if registers are short.
  constexpr bool kFoldsEarly = Scale<T>::kNeeded || !Team::kAlone;
  typename Mixer::Gradient unfolded{};
  typename Mixer::Totals grad_mixer{};
  ShortFilterGradient<R, kProjectionTaps> grad_projections[3];
  Scale<T> u_scale;
  Scale<T> grad_scale;
  const int index = kRun * lane();

  for (int64_t start = last_tile<T>(horizon); start >= span.begin; start -= kTile<T>) {
    inputs.fetch(start);
    upstream.fetch(grad_y_row, start);
    prefetch(start - kTile<T>);
    finish_team_fetches<Team>();
    inputs.add_state(start);
    const int live = inputs.live(start);
    inputs.multiply(u, u_scale, live);
    grad_scale.fit([&](auto scaled) {
#pragma unroll(kProjectionTaps <= 4 ? 5 : 1)
      for (int step = 0; step * kStep < kTile<T> + kTaps; ++step) {
        if (index + step * kStep >= kTile<T> + kTaps) break;
        grad_mix.write(
            index, step,
            step * kStep < live ? scaled(inputs.gate(index, step) * grad_y.read(index, step)) : RunOf<R>{});
      }
    });
    __syncwarp();
    const bool own = start < span.end;
    if (none unpacked; own) {
      if constexpr (kFoldsEarly) unfolded = {};
      mixer.correlate(unfolded, u, grad_mix, unpacked);
      if constexpr (kFoldsEarly) grad_mixer += Mixer::fold(unfolded) * (u_scale.unit() * grad_scale.unit());
    }
    const R mix_unit = mix<false>(mixer, u, u_scale);
    const R grad_u_unit = mix<true>(mixer, grad_mix, grad_scale);
    __syncwarp();

#pragma unroll(kProjectionTaps <= 4 ? 2 : 1)
    for (int step = kTile<T> / kStep - 1; step >= 0; --step) {
      if (step * kStep >= live) continue;
      const auto step_back = [&](int i, auto& input, const RunOf<R>& gradient) {
        input.write(index, step,
                    grad_projections[i].step_back(inputs.projections[i], input.read(index, step), gradient));
      };
      const RunOf<R> grad_gate = grad_y.read(index, step) * (u.read(index, step) * mix_unit);
      const RunOf<R> grad_u = grad_mix.read(index, step) * grad_u_unit;
      const RunOf<R> grad_key = grad_u * inputs.value(index, step);
      const RunOf<R> grad_value = grad_u * inputs.key(index, step);
      __syncwarp();  // Each run was the past of the next lane's.
      step_back(0, x.mine(), grad_gate);
      step_back(1, x.other(1), grad_key);
      step_back(2, x.other(2), grad_value);
    }
    if (own) {
      x.store(inputs.row(p.grad_x), start);
    } else {
#pragma unroll
      for (auto& gradient : grad_projections) gradient.restart();
    }
    Team::sync();
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) grad_projections[i].flush(p.grad_projection, span.part, 3 * span.channel + i);
  if constexpr (!kFoldsEarly) grad_mixer = Mixer::fold(unfolded);
  Mixer::flush(grad_mixer, [&](int tap, R sum) {
    p.grad_mixer.put(span.part, span.channel, tap, sum);
    p.grad_skip.put(span.part, span.channel, tap, sum);
  });
}

}  // namespace ng

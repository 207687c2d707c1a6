// What a warp of the mixer's kernels knows of its span: where its states lie, and how to project them.
#pragma once

#include "ops/conv/team.cuh"
#include "ops/modal/chunk_scanner.cuh"
#include "ops/modal/lane_scanner.cuh"

namespace ng {

template <class TileScanner, int kProjectionTaps, class Warps>
class Span {
 public:
  using Scanner = TileScanner;
  using Team = Warps;
  static constexpr int kTaps = kProjectionTaps;
  using T = typename Scanner::Element;
  using R = Real<T>;
  static constexpr int kPast = kTaps - 1;
  static_assert(kPast < kModalRun, "a run's past lies in the run before it");
  // A run, after the samples that its projection needs.
  using Window = Vector<R, kPast + kModalRun>;

  __device__ explicit Span(const ModalMixerParams& p)
      : row(p.extent.spans.quotient(Team::first_span(p.extent, blockIdx.x)) + Team::warp()),
        index(p.extent.spans.remainder(Team::first_span(p.extent, blockIdx.x))),
        batch(p.extent.channels.quotient(row - Team::warp())),
        channel(p.extent.channels.remainder(row - Team::warp()) + Team::warp()),
        tiles(p.tiles()),
        begin(index * p.extent.span / kModalTile),
        end(min((index + 1) * p.extent.span / kModalTile, p.tiles())),
        p_(p) {
    __builtin_assume(threadIdx.x < Team::kThreads);
    R tap = 1;
    if (p.projection.data != nullptr && lane() < 3 * kTaps)
      tap = p.projection.at<R>(3 * channel + lane() / kTaps, lane() % kTaps);
#pragma unroll
    for (int k = 0; k < 3 * kTaps; ++k) taps[k / kTaps][k % kTaps] = __shfl_sync(kWholeWarp, tap, k);
  }

  // How many of a tile's samples exist.
  __device__ int count(int tile) const {
    return tile + 1 < tiles ? kModalTile : static_cast<int>(p_.extent.length - int64_t{tile} * kModalTile);
  }

  // These are null where their tensors are absent.
  __device__ R* seam(int span) const {
    return modes_in(p_.seams, int64_t{row} * p_.extent.spans.value + span);
  }
  __device__ R* scratch() const {
    return modes_in(p_.scratch, 2 * (int64_t{row} * p_.extent.spans.value + index));
  }
  __device__ R* checkpoint(int tile) const { return modes_in(p_.checkpoints, int64_t{row} * tiles + tile); }
  __device__ R* modes(const ModalStateRef& state) const { return state.modes.at<R>(batch, channel); }
  __device__ T* history(const ModalStateRef& state, int i) const {
    return state.history.at<T>(batch, 3 * channel + i);
  }

  // Where its shares of the parameters' gradients go.
  __device__ int64_t part() const { return int64_t{batch} * p_.extent.spans.value + index; }

  // Lane m % 32 moves mode m. A null source is zero, and a null destination is skipped.
  __device__ void copy_modes(R* destination, const R* source) const {
    if (destination == nullptr) return;
#pragma unroll 1
    for (int m = lane(); m < p_.modes.count(); m += kWarpSize)
      destination[m] = source == nullptr ? 0 : source[m];
  }

  // Puts the samples before time 0 into the rows of the first tile.
  template <class Rows>
  __device__ void add_history(Rows rows) const {
    if (lane() >= 3 * kPast) return;
    const int i = lane() % 3;
    rows[i].sample(lane() / 3 - kPast) =
        p_.initial.history.data == nullptr ? T{} : history(p_.initial, i)[lane() / 3];
  }

  __device__ static Samples<R> read(TileRow<T>& source) {
    const auto first = source.run(Scanner::run(0));
    const auto second = source.run(Scanner::run(1));
    Samples<R> samples;
#pragma unroll
    for (int e = 0; e < kModalRun; ++e) {
      samples[e] = first[e];
      samples[kModalRun + e] = second[e];
    }
    return samples;
  }

  // Other lanes may have been reading these samples as their past.
  __device__ static void write(TileRow<T>& destination, const Samples<R>& samples) {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      typename TileRow<T>::Run run;
#pragma unroll
      for (int e = 0; e < kModalRun; ++e) run[e] = samples[r * kModalRun + e];
      destination.set_run(Scanner::run(r), run);
    }
  }

  __device__ static Window window(TileRow<T>& source, int r) {
    const auto before = source.run(Scanner::run(r) - 1);
    const auto run = source.run(Scanner::run(r));
    Window window;
#pragma unroll
    for (int e = 0; e < kPast + kModalRun; ++e)
      window[e] = e < kPast ? before[kModalRun - kPast + e] : run[e - kPast];
    return window;
  }

  template <class Rows>
  __device__ Samples<R> project(Rows rows, int i) const {
    Samples<R> projected;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Window x = window(rows[i], r);
#pragma unroll
      for (int e = 0; e < kModalRun; ++e) {
        R sum = taps[i][0] * x[kPast + e];
#pragma unroll
        for (int j = 1; j < kTaps; ++j) sum += taps[i][j] * x[kPast + e - j];
        projected[r * kModalRun + e] = sum;
      }
    }
    return projected;
  }

  // For a tile that ends early, after `count` samples: calls visit(k, lag, pole^lag) on each of this lane's
  // samples that exist, where lag is the distance to the last one.
  template <class Visit>
  __device__ static void weigh_from_end(R log_pole, int count, Visit visit) {
    const R pole = exp(log_pole);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int first_lag = count - 1 - kModalRun * Scanner::run(r);
      R weight = power(log_pole, max(first_lag - (kModalRun - 1), 0));
#pragma unroll
      for (int e = kModalRun - 1; e >= 0; --e) {
        if (e > first_lag) continue;
        visit(r * kModalRun + e, first_lag - e, weight);
        weight *= pole;
      }
    }
  }

  // Takes the modes through such a tile. A scanner would go on to its end, and the decay that this adds
  // cannot be undone. `after` may be `before`.
  __device__ void end_early(int count, const R* before, const Samples<R>& u, R* after) const {
#pragma unroll 1
    for (int m = 0; m < p_.modes.count(); ++m) {
      const R log_pole = p_.modes.log_pole<R>(channel, m);
      R sum = 0;
      weigh_from_end(log_pole, count, [&](int k, int, R weight) { sum += weight * u[k]; });
      sum = warp_reduce<Sum>(sum);
      if (lane() == m % kWarpSize) after[m] = Decay<R>(log_pole, count)(before[m], sum);
    }
  }

  // A grid has fewer than 2^31 blocks, and a row fewer than 2^31 tiles.
  const int row;
  const int index;
  const int batch;
  const int channel;
  const int tiles;
  const int begin;  // In tiles.
  const int end;
  R taps[3][kTaps];

 private:
  __device__ R* modes_in(void* data, int64_t entry) const {
    return data == nullptr ? nullptr : static_cast<R*>(data) + entry * p_.modes.count();
  }

  const ModalMixerParams& p_;
};

}  // namespace ng

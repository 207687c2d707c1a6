// What a warp of the mixer's kernels knows of its segment: where its signals lie, and how to project them.
#pragma once

#include "ops/modal/chunk_scanner.cuh"
#include "ops/modal/lane_scanner.cuh"

namespace ng {

// Sets of a channel's signals: the three of x, and the gradient of y.
inline constexpr int kPostGate = 0b0001;
inline constexpr int kProduct = 0b0110;
inline constexpr int kGradient = 0b1000;

template <class Scanner, int kTaps>
class Segment {
 public:
  using T = typename Scanner::Element;
  using R = Real<T>;
  static constexpr int kPast = kTaps - 1;
  static_assert(kPast < kModalRun, "a run's past lies in the run before it");
  // A run, after the samples that its projection needs.
  using Window = Values<R, kPast + kModalRun>;

  __device__ explicit Segment(const ModalMixerParams& p)
      : row(blockIdx.x / static_cast<uint32_t>(p.segments)),
        index(blockIdx.x - row * static_cast<uint32_t>(p.segments)),
        batch(row / static_cast<uint32_t>(p.channels)),
        channel(row - batch * static_cast<uint32_t>(p.channels)),
        tiles(p.tiles()),
        begin(index * p.segment_tiles),
        end(min(begin + static_cast<int>(p.segment_tiles), tiles)),
        p_(p),
        x_(p.x.row<T>(batch, 3 * int64_t{channel})),
        grad_y_(p.grad_y.row<T>(batch, channel)),
        aligned_(is_aligned(x_) && is_aligned(x_ + p.x.channel_stride) && is_aligned(grad_y_)) {
    R tap = 1;
    if (p.projection.data != nullptr && lane() < 3 * kTaps)
      tap = p.projection.of_channel<R>(3 * channel + lane() / kTaps, lane() % kTaps);
#pragma unroll
    for (int k = 0; k < 3 * kTaps; ++k) taps[k / kTaps][k % kTaps] = __shfl_sync(kWholeWarp, tap, k);
  }

  // How many of a tile's samples exist.
  __device__ int count(int tile) const {
    return tile + 1 < tiles ? kModalTile : static_cast<int>(p_.length - int64_t{tile} * kModalTile);
  }

  // This row's part of [batch, channels, entries, modes], or null.
  __device__ R* modes_in(void* data, int entries = 1, int entry = 0) const {
    return data == nullptr ? nullptr
                           : static_cast<R*>(data) + (int64_t{row} * entries + entry) * p_.modes.count;
  }
  __device__ R* seam(int segment) const { return modes_in(p_.seams, p_.segments, segment); }
  __device__ R* checkpoint(int tile) const { return modes_in(p_.checkpoints, tiles, tile); }
  __device__ T* history(const ModalStateRef& state, int i) const {
    return static_cast<T*>(state.history) + (3 * int64_t{row} + i) * kPast;
  }

  // Lane m % 32 moves mode m. A null source is zero, and a null destination is skipped.
  __device__ void copy_modes(R* destination, const R* source) const {
    if (destination == nullptr) return;
#pragma unroll 1
    for (int m = lane(); m < p_.modes.count; m += kWarpSize)
      destination[m] = source == nullptr ? 0 : source[m];
  }

  // Starts to fetch a tile of some signals.
  template <int kSignals>
  __device__ void fetch(TileRow<T>* rows, int tile) const {
    const int64_t first = int64_t{tile} * kModalTile;
    if (aligned_ && tile > 0 && count(tile) == kModalTile) {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (kSignals >> i & 1) rows[i].fetch_whole(x_ + i * p_.x.channel_stride + first, kPast > 0);
      }
      if (kSignals & kGradient) rows[3].fetch_whole(grad_y_ + first, false);
      return;
    }
#pragma unroll 1
    for (int i = 0; kSignals >> i != 0; ++i) {
      if ((kSignals >> i & 1) == 0) continue;
      const T* source = (i < 3 ? x_ + i * p_.x.channel_stride : grad_y_) + first;
      rows[i].fetch(source, count(tile), kPast > 0 && i < 3 && tile > 0);
      if (i < 3 && tile == 0 && lane() < kPast)
        rows[i].sample(lane() - kPast) = p_.initial.history == nullptr ? T{} : history(p_.initial, i)[lane()];
    }
  }

  // Writes a tile of this channel's kCount rows of `signal`.
  template <int kCount>
  __device__ void flush(TileRow<T>* rows, const ModalSignal& signal, int tile) const {
    T* destination = signal.row<T>(batch, kCount * int64_t{channel}) + int64_t{tile} * kModalTile;
    __syncwarp();
    if (count(tile) == kModalTile && is_aligned(destination) &&
        (kCount == 1 || is_aligned(destination + signal.channel_stride))) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rows[i].flush_whole(destination + i * signal.channel_stride);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) rows[i].flush(destination + i * signal.channel_stride, count(tile));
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

  __device__ Samples<R> project(TileRow<T>* rows, int i) const {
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

  // A grid has fewer than 2^31 blocks, and a row fewer than 2^31 tiles.
  const uint32_t row;
  const int index;
  const uint32_t batch;
  const uint32_t channel;
  const int tiles;
  const int begin;  // In tiles.
  const int end;
  R taps[3][kTaps];

 private:
  const ModalMixerParams& p_;
  const T* x_;
  const T* grad_y_;
  bool aligned_;
};

// Calls visit(tile, rows) on `count` tiles, from `first` in steps of kStep, while it fetches the next.
template <int kSignals, int kStep, class Segment, class Visit>
__device__ void for_each_tile(const Segment& segment, int first, int count, Visit visit) {
  __shared__ TileRow<typename Segment::T> stages[2][kSignals & kGradient ? 4 : 3];
#pragma unroll 1
  for (int i = -1; i < count; ++i) {
    __syncwarp();
    if (i + 1 < count) segment.template fetch<kSignals>(stages[(i + 1) & 1], first + (i + 1) * kStep);
    commit_copies();
    if (i < 0) continue;
    wait_for_copies<1>();
    __syncwarp();
    visit(first + i * kStep, stages[i & 1]);
  }
  __syncwarp();
}

}  // namespace ng

// A warp's piece of one row in shared memory. All that kernels over rows know of ends, states and alignment
// is here: they compute on whole tiles, in which samples outside the signal are zero.
#pragma once

#include "ops/conv/team.cuh"
#include "runtime/cuda/mma.cuh"
#include "runtime/cuda/reduce.cuh"

namespace ng {

// A lane computes on a run of neighbouring samples, and so a warp on a step of 32 runs.
inline constexpr int kRun = 8;
inline constexpr int kStep = kRun * kWarpSize;
template <class T>
inline constexpr int kTile = kConvTileBytes / sizeof(T);

template <class R>
using RunOf = Values<R, kRun>;

// Sequence numbers are staged like samples, and stay integers.
template <>
struct Arithmetic<uint32_t> {
  using Type = uint32_t;
};

// The start of the tile that holds the sample before `end`.
template <class T>
__device__ int64_t last_tile(int64_t end) {
  return (end - 1) & -int64_t{kTile<T>};
}

// The span that a warp works on.
struct Span {
  uint32_t batch;
  uint32_t channel;
  int64_t part;  // Its place among the spans of its channel.
  int64_t begin;
  int64_t end;

  __device__ explicit Span(const ConvExtent& extent, uint32_t block = blockIdx.x) {
    const uint32_t row = extent.spans.quotient(block);
    const uint32_t index = block - row * extent.spans.value;
    batch = extent.channels.quotient(row);
    channel = row - batch * extent.channels.value;
    part = int64_t{batch} * extent.spans.value + index;
    begin = extent.begin + index * extent.span;
    end = min(begin + extent.span, extent.length);
  }

  // That of this warp of a team. All but the channel is uniform over the block, which saves registers.
  template <class Team>
  __device__ static Span in(const ConvExtent& extent, uint32_t block = blockIdx.x) {
    Span span(extent, Team::first_span(extent, block));
    span.channel += Team::warp();
    return span;
  }

  // A march back in time takes in `reach` samples after the span, and starts at the tile that holds the last.
  __device__ int64_t horizon(const ConvExtent& extent, int reach) const {
    return min(end + reach, extent.length);
  }
};

// One row of a signal whose samples are neighbours.
template <class T>
struct Row {
  const StatefulRef& signal;
  const ConvExtent& extent;
  uint32_t batch;
  uint32_t channel;
  int64_t length = extent.length;  // Samples from here on count as zero.
  T* now = signal.now.template at<T>(batch, channel);

  // The row `count` channels on.
  __device__ Row following(int count) const { return {signal, extent, batch, channel + count, length}; }

  // Brings a tile to L2, which hides the latency of memory without a second buffer. Backward kernels have
  // enough loads in flight, and measure slower if they run a tile ahead.
  __device__ void prefetch(int64_t start) const {
    const int64_t time = start + lane() * (kTile<T> / kWarpSize);
    if (time >= 0 && time < length) prefetch_to_l2(now + time);
  }
};

// Where 16 bytes follow each 128, neither runs of 32 bytes nor the rows of a tensor-core operand share banks.
template <bool kPadded = true>
__device__ constexpr int padded(int byte) {
  return kPadded ? byte + (byte >> 7 << 4) : byte;
}

// The three functions below take the rare cases, out of line so that a kernel's loop stays small.

// Fills a strip with `count` samples from time `first` on, whatever the row's alignment and wherever it ends.
template <bool kPadded, class T>
__device__ __noinline__ void fetch_ragged(char* strip, const T* row, int64_t length, int64_t first,
                                          int count) {
  const auto byte_of = [&](int64_t time) {
    return static_cast<int>(max(int64_t{0}, min(time - first, int64_t{count})) * sizeof(T));
  };
  const int begin = byte_of(0);
  const int end = byte_of(length);
  const int bytes = count * sizeof(T);
  const char* source = reinterpret_cast<const char*>(row + first);
  if (is_aligned(row) && end % 16 == 0) {
#pragma unroll 1
    for (int at = 16 * lane(); at < bytes; at += 16 * kWarpSize) {
      copy_async(strip + padded<kPadded>(at), source + at, at >= begin && at < end);
    }
  } else if (is_aligned(row, 4) && end % 4 == 0) {
#pragma unroll 4
    for (int at = 4 * lane(); at < bytes; at += 4 * kWarpSize) {
      copy_async<4>(strip + padded<kPadded>(at), source + at, at >= begin && at < end);
    }
  } else if constexpr (sizeof(T) == 2) {
    constexpr int kBatch = 12;
    for (int first = 2 * lane(); first < bytes; first += 2 * kWarpSize * kBatch) {
      uint16_t samples[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + 2 * kWarpSize * i;
        samples[i] = at >= begin && at < end ? __ldg(reinterpret_cast<const uint16_t*>(source + at)) : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = first + 2 * kWarpSize * i;
        if (at < bytes) *reinterpret_cast<uint16_t*>(strip + padded<kPadded>(at)) = samples[i];
      }
    }
  }
}

// Stores a strip's `count` samples from `index` on.
template <bool kPadded, class T>
__device__ __noinline__ void store_ragged(const char* strip, int index, int count, T* destination) {
  constexpr int kVector = 16 / sizeof(T);
  const int whole = is_aligned(destination) ? count & -kVector : 0;
#pragma unroll 1
  for (int i = kVector * lane(); i < whole; i += kVector * kWarpSize) {
    store(destination, i, load<T, kVector>(strip + padded<kPadded>((index + i) * sizeof(T)), 0));
  }
#pragma unroll 4
  for (int i = whole + lane(); i < count; i += kWarpSize) {
    destination[i] = *reinterpret_cast<const T*>(strip + padded<kPadded>((index + i) * sizeof(T)));
  }
}

// Moves what a state holds of the times from `begin` to `end`, to or from a strip that starts at time
// `first`.
template <bool kPadded, bool kToState, class T>
__device__ __noinline__ void move_state(char* strip, int64_t first, int64_t begin, int64_t end, T* state,
                                        int64_t stride, int64_t history) {
#pragma unroll 1
  for (int64_t time = max(begin, -history) + lane(); time < min(end, int64_t{0}); time += kWarpSize) {
    T& staged = *reinterpret_cast<T*>(strip + padded<kPadded>(static_cast<int>(time - first) * sizeof(T)));
    T& kept = state[(history + time) * stride];
    (kToState ? kept : staged) = kToState ? staged : kept;
  }
  __syncwarp();
}

// The samples from -kBefore to kSamples + kAfter, counted from the start of a tile.
template <class T, int kBefore = 0, int kAfter = 0, bool kPadded = true, int kSamples = kTile<T>>
class Strip {
  static_assert(kBefore % kRun == 0 && kAfter % kRun == 0);
  static constexpr int kSize = sizeof(T);
  static constexpr int kAll = kBefore + kSamples + kAfter;

 public:
  using Run = RunOf<Real<T>>;
  static constexpr int kFirst = -kBefore;
  static constexpr int kEnd = kSamples + kAfter;

  // The byte at which a sample lies.
  __device__ static int place(int index) { return padded<kPadded>((kBefore + index) * kSize); }

  // Sample `index + step * kStep`. Steps are apart so that an unrolled loop over them has constant offsets.
  __device__ T* at(int index, int step = 0) {
    return reinterpret_cast<T*>(bytes_ + place(index) + step * padded<kPadded>(kStep * kSize));
  }

  __device__ Run read(int index, int step = 0) { return widen<Run>(load<T, kRun>(at(index, step), 0)); }
  __device__ void write(int index, int step, const Run& run) {
    ng::store(at(index, step), 0, narrow<T>(run));
  }

  // A run, after the kPast samples that precede it.
  template <int kPast>
  __device__ Values<Real<T>, kPast + kRun> read_with_past(int index, int step) {
    Values<Real<T>, kPast + kRun> window;
#pragma unroll
    for (int first = kPast; first > -kRun; first -= kRun) {
      const Run run = read(index + first - kPast, step);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i >= 0) window[first + i] = run[i];
      }
    }
    return window;
  }

  // Starts to fill the strip for the tile at `start`. See finish_fetches().
  __device__ void fetch(const T* row, int64_t length, int64_t start) {
    const int reach = static_cast<int>(max(int64_t{0}, min(length - start, int64_t{kSamples + kAfter})));
    const int begin = (kBefore - static_cast<int>(min(start, int64_t{kBefore}))) * kSize;
    const int end = (kBefore + reach) * kSize;
    const auto* source = reinterpret_cast<const char*>(row + (start - kBefore));
    const bool whole = start >= 0 && reach >= kSamples;
    if (whole && is_aligned(row) && end % 16 == 0) return fetch_whole<16>(source, begin, end);
    if (whole && is_aligned(row, 4) && end % 4 == 0) return fetch_words(source, begin, end);
    fetch_ragged<kPadded>(bytes_, row, length, start - kBefore, kAll);
  }
  __device__ void fetch(const Row<T>& row, int64_t start) { fetch(row.now, row.length, start); }

  // Puts the state, if there is one, over the zeros that a finished fetch left before time 0.
  __device__ void add_state(const Row<T>& row, int64_t start) {
    if (start < kBefore) exchange<false>(row, start, start - kBefore, start + kSamples + kAfter);
  }

  // Writes out the tile, which any lane may have just written. One before time 0 goes to the state.
  __device__ void store(const Row<T>& row, int64_t start) {
    __syncwarp();
    if (start < 0) return exchange<true>(row, start, start, start + kSamples);
    if (row.signal.now.data == nullptr) return;
    const int count = static_cast<int>(min(row.length - start, int64_t{kSamples}));
    if (count == kSamples && is_aligned(row.now)) return store_whole<16>(row.now + start);
    if (count == kSamples && is_aligned(row.now, 4)) return store_words(row.now + start);
    store_ragged<kPadded>(bytes_, kBefore, count, row.now + start);
  }

 private:
  // For a tile that lies inside the signal. Only the halos need `begin` and `end`, which count bytes.
  template <int kWidth>
  __device__ void fetch_whole(const char* source, int begin, int end) {
    constexpr int kSweep = kWidth * kWarpSize;
    char* destination = bytes_ + padded<kPadded>(kWidth * lane());
    source += kWidth * lane();
#pragma unroll
    for (int first = 0; first < kAll * kSize; first += kSweep) {
      const int at = first + kWidth * lane();
      if (first + kSweep > kAll * kSize && at >= kAll * kSize) break;
      const bool inside = (first >= kBefore * kSize || at >= begin) &&
                          (first + kSweep <= (kBefore + kSamples) * kSize || at < end);
      copy_async<kWidth>(destination + padded<kPadded>(first), source + first, inside);
    }
  }

  template <int kWidth>
  __device__ void store_whole(T* destination) {
    constexpr int kWords = kWidth / 4;
    const char* source = bytes_ + padded<kPadded>(kBefore * kSize + kWidth * lane());
    __builtin_assume(__isShared(source) && __isGlobal(destination));
#pragma unroll
    for (int first = 0; first < kSamples * kSize; first += kWidth * kWarpSize) {
      ng::store(destination, first / 4 + kWords * lane(),
                load<uint32_t, kWords>(source + padded<kPadded>(first), 0));
    }
  }

  __device__ __noinline__ void fetch_words(const char* source, int begin, int end) {
    fetch_whole<4>(source, begin, end);
  }
  __device__ __noinline__ void store_words(T* destination) { store_whole<4>(destination); }

  template <bool kToState>
  __device__ void exchange(const Row<T>& row, int64_t start, int64_t begin, int64_t end) {
    const SignalRef& state = row.signal.before;
    if (state.data == nullptr) return;
    move_state<kPadded, kToState>(bytes_, start - kBefore, begin, end, state.at<T>(row.batch, row.channel),
                                  state.time_stride, row.extent.history);
  }

  alignas(16) char bytes_[padded<kPadded>(kAll * kSize)];
};

// One that tensor cores do not touch.
template <class T, int kBefore = 0, int kAfter = 0>
using RunStrip = Strip<T, kBefore, kAfter, (sizeof(T) > 2)>;

// Waits until a warp's lanes can read what all of them have fetched.
__device__ inline void finish_fetches() {
  commit_copies();
  wait_for_copies();
  __syncwarp();
}

}  // namespace ng

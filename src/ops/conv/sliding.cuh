// Up to kTaps taps of a filter, slid over runs eight taps at a time in full precision. It stands in for
// Toeplitz, whose members it has, for FP32 and FP64 and for packed sequences.
#pragma once

#include "ops/conv/strip.cuh"

namespace ng {

// The sequences of the tokens in a tile, and of those in the strip that its sums reach into.
template <class T, int kBefore, int kAfter>
struct Sequences {
  Strip<uint32_t, 0, 0, true, kTile<T>> own;
  Strip<uint32_t, kBefore, kAfter, true, kTile<T>> reached;
};

// Without sequences, every token belongs to the first.
__device__ inline RunOf<uint32_t> own_sequences(none, int) { return {1, 1, 1, 1, 1, 1, 1, 1}; }
__device__ inline RunOf<uint32_t> reached_sequences(none, int) { return own_sequences({}, 0); }

template <class T, int kBefore, int kAfter>
__device__ RunOf<uint32_t> own_sequences(Sequences<T, kBefore, kAfter>& sequences, int index) {
  RunOf<uint32_t> run = sequences.own.read(index);
#pragma unroll
  for (int i = 0; i < kRun; ++i) run[i] = sought(run[i]);
  return run;
}

template <class T, int kBefore, int kAfter>
__device__ RunOf<uint32_t> reached_sequences(Sequences<T, kBefore, kAfter>& sequences, int index) {
  return sequences.reached.read(index);
}

template <class T, int kTaps, bool>
class Sliding {
  using R = Real<T>;
  static constexpr int kSteps = kTile<T> / kStep;
  static constexpr int kGroups = kTaps / kRun;
  static_assert(kWarpSize % kGroups == 0);

 public:
  struct Shared {
    alignas(16) R taps[kTaps];
  };
  struct Sums {
    RunOf<R> steps[kSteps];
  };
  // A lane has one group of taps. Those that have the same one share the tile.
  using Gradient = RunOf<R>;
  using Totals = Gradient;

  __device__ explicit Sliding(Shared& shared) : shared_(shared) {}

  __device__ void load(const FilterRef& filter, uint32_t channel, int64_t first_tap, R skip = 0) {
    for (int j = lane(); j < kTaps; j += kWarpSize) {
      shared_.taps[j] = filter.at<R>(channel, first_tap + j) + (j == 0 ? skip : 0);
    }
    groups_ = static_cast<int>(ceil_div(min(filter.taps - first_tap, int64_t{kTaps}), kRun));
    __syncwarp();
  }

  __device__ R unit() const { return 1; }

  template <bool kFuture, class Source, class Packing>
  __device__ void add(Sums& sums, Source& x, Packing& sequences) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      int index = kRun * lane() + step * kStep;
      const RunOf<uint32_t> own = own_sequences(sequences, index);
      Neighbours near = neighbours(x, sequences, index);
#pragma unroll 2
      for (int group = 0; group < groups_; ++group) {
        index += kFuture ? kRun : -kRun;
        const Neighbours far = neighbours(x, sequences, index);
        const auto taps = widen<RunOf<R>>(ng::load<R, kRun>(shared_.taps, kRun * group));
        for_each_pair<kFuture>(own, near, far,
                               [&](int i, int j, R sample) { sums.steps[step][i] += taps[j] * sample; });
        near = far;
      }
    }
  }

  template <class Destination, class Packing, class Function>
  __device__ void write(const Sums& sums, Destination& y, Packing& sequences, Function finish) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const RunOf<uint32_t> own = own_sequences(sequences, kRun * lane() + step * kStep);
      RunOf<R> run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = own[i] == sought(0) ? 0 : finish(sums.steps[step][i]);
      y.write(kRun * lane(), step, run);
    }
  }

  template <class Own, class Later, class Packing>
  __device__ void correlate(Gradient& gradient, Own& own, Later& later, Packing& sequences) const {
    RunOf<R> sums{};  // A tile's own sum keeps the rounding error of a long row small.
#pragma unroll 2
    for (int index = lane() / kGroups * kRun; index < kTile<T>; index += kStep / kGroups) {
      const RunOf<R> factors = own.read(index);
      const int first = index + lane() % kGroups * kRun;
      for_each_pair<true>(own_sequences(sequences, index), neighbours(later, sequences, first),
                          neighbours(later, sequences, first + kRun),
                          [&](int i, int j, R sample) { sums[j] += factors[i] * sample; });
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) gradient[j] += sums[j];
  }

  __device__ static Totals fold(const Gradient& gradient) { return gradient; }

  template <class Function>
  __device__ static void flush(const Totals& totals, Function put) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      R sum = totals[j];
#pragma unroll
      for (int distance = kGroups; distance < kWarpSize; distance *= 2) {
        sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      }
      if (lane() < kGroups) put(kRun * lane() + j, sum);
    }
  }

 private:
  struct Neighbours {
    RunOf<R> samples;
    RunOf<uint32_t> sequences;
  };

  template <class Source, class Packing>
  __device__ static Neighbours neighbours(Source& x, Packing& sequences, int index) {
    return {x.read(index), reached_sequences(sequences, index)};
  }

  // Calls visit(i, j, the sample j places from a run's token i), if the two are of one sequence.
  template <bool kFuture, class Function>
  __device__ static void for_each_pair(const RunOf<uint32_t>& own, const Neighbours& near,
                                       const Neighbours& far, Function visit) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int place = kFuture ? i + j : i - j;
        const Neighbours& run = place >= 0 && place < kRun ? near : far;
        if (run.sequences[place & (kRun - 1)] == own[i]) visit(i, j, run.samples[place & (kRun - 1)]);
      }
    }
  }

  Shared& shared_;
  int groups_;
};

}  // namespace ng

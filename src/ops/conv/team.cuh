// Lets a kernel over rows read and write channel-last signals. A team of warps takes neighbouring channels,
// as many as fill a sector, and moves their tiles together: each thread turns 8 times x 4 channels over in
// its registers. A team of one warp takes a row whose samples are neighbours.
#pragma once

#include "ops/conv/strip.cuh"

namespace ng {

template <int kWarps>
struct Team {
  static_assert(kWarps == 1 || kWarps == kTeamChannels);

  __device__ static int warp() { return kWarps == 1 ? 0 : threadIdx.x / kWarpSize; }
  __device__ static void sync() { kWarps == 1 ? __syncwarp() : __syncthreads(); }
  __device__ static void finish_fetches() { kWarps == 1 ? ng::finish_fetches() : __syncthreads(); }

  // Blocks that run side by side take neighbouring channels. Warp 4a + b takes channel 4b + a, so that the
  // threads of one time write to neighbouring strips.
  __device__ static Span span(const ConvExtent& extent, uint32_t block) {
    if constexpr (kWarps == 1) return Span(extent, block);
    const uint32_t teams = extent.channels.value / kWarps;
    const int part = block / teams;
    const uint32_t channel = block % teams * kWarps + warp() % 4 * 4 + warp() / 4;
    const uint32_t row = extent.spans.quotient(part) * extent.channels.value + channel;
    return Span(extent, row * extent.spans.value + extent.spans.remainder(part));
  }

  template <class Memory>
  __device__ static Memory& shared() {
    if constexpr (kWarps == 1) {
      __shared__ Memory memory;
      return memory;
    } else {
      extern __shared__ uint4 dynamic_memory[];
      return *reinterpret_cast<Memory*>(dynamic_memory);
    }
  }
};

// A strip for each warp of a team. Moves follow the rules of Strip's, with the team's barrier for the warp's.
template <int kWarps, class T, int kBefore = 0, int kAfter = 0>
class Strips {
  static_assert(sizeof(T) == 2);
  static constexpr int kAll = kBefore + kTile<T> + kAfter;
  static constexpr int kQuad = 4;
  using One = Strip<T, kBefore, kAfter>;

 public:
  __device__ One& mine() { return slots_[Team<kWarps>::warp()].strip; }

  // Starts to copy a tile as it lies, while the strips are in use. Each fetch() needs this first. A warp
  // copies the 64 times that it will turn over.
  __device__ void prefetch(const Row<T>& row, int64_t start) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kAll; first += kTile<T>) {
      const int index = first + Team<kWarps>::warp() * 64 + lane() / 2;
      const int64_t time = start - kBefore + index;
      const T* source = first_at(row, time) + lane() % 2 * 8;
#pragma unroll
      for (int i = 0; i < 64; i += 16, source += 16 * row.signal.now.time_stride) {
        if (index + i >= kAll) break;
        copy_async(raw_at(index + i) + lane() % 2 * 8, source, time + i >= 0 && time + i < row.length);
      }
    }
  }

  __device__ void fetch(const Row<T>&, int64_t) {
    finish_fetches();
    const int quad = threadIdx.x % kQuad;
#pragma unroll
    for (int first = 0; first < kAll; first += kTile<T>) {
      const int index = first + threadIdx.x / kQuad * kRun;
      if (index >= kAll) break;
      Packed<T, kQuad> times[kRun];
#pragma unroll
      for (int t = 0; t < kRun; ++t) times[t] = load<T, kQuad>(raw_at(index), t * kWarps + kQuad * quad);
#pragma unroll
      for (int c = 0; c < kQuad; ++c) {
        Packed<T, kRun> run;
#pragma unroll
        for (int w = 0; w < kRun / 2; ++w)
          run.words[w] = halves(times[2 * w].words[c / 2], times[2 * w + 1].words[c / 2], c % 2);
        ng::store(slots_[kQuad * c + quad].strip.at(index - kBefore), 0, run);
      }
    }
  }

  __device__ void store(const Row<T>& row, int64_t start) {
    if (start < 0 || row.signal.now.data == nullptr) return mine().store(row, start);
    __syncthreads();
    const int quad = threadIdx.x % kQuad;
    const int index = threadIdx.x / kQuad * kRun;
    Packed<T, kRun> runs[kQuad];
#pragma unroll
    for (int c = 0; c < kQuad; ++c) runs[c] = load<T, kRun>(slots_[kQuad * c + quad].strip.at(index), 0);
    const auto count = static_cast<int>(min(row.length - start, int64_t{kTile<T>})) - index;
    T* destination = first_at(row, start + index) + kQuad * quad;
#pragma unroll
    for (int t = 0; t < kRun; ++t, destination += row.signal.now.time_stride) {
      const Packed<T, kQuad> time{halves(runs[0].words[t / 2], runs[1].words[t / 2], t % 2),
                                  halves(runs[2].words[t / 2], runs[3].words[t / 2], t % 2)};
      if (t < count) ng::store(destination, 0, time);
    }
  }

 private:
  // The team's first channel.
  __device__ static T* first_at(const Row<T>& row, int64_t time) {
    return row.signal.now.template at<T>(row.batch, row.channel & -kWarps, time);
  }

  // A time's room follows each run of times, so that the runs of a half warp do not share banks.
  __device__ T* raw_at(int index) { return raw_[index + index / kRun]; }

  // The low halves of two words, or the high ones.
  __device__ static uint32_t halves(uint32_t first, uint32_t second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  // Neighbours lie 32 bytes apart in the banks, which is what the two runs of a quarter warp leave free.
  union Slot {
    One strip;
    char bytes[round_up(sizeof(One) - 32, 128) + 32];
  };
  Slot slots_[kWarps];
  T raw_[kAll + kAll / kRun][kWarps];
};

template <class T, int kBefore, int kAfter>
struct Strips<1, T, kBefore, kAfter> : Strip<T, kBefore, kAfter> {
  __device__ Strip<T, kBefore, kAfter>& mine() { return *this; }
  __device__ void prefetch(const Row<T>& row, int64_t start) const { row.prefetch(start); }
};

}  // namespace ng

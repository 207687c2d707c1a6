// Moves a team's tiles between channel-last signals in memory and a panel of rows in shared memory.
//
// Each thread turns 8 times x kWidth channels over in its registers. Where there is room and channels move in
// whole vectors, the next tile is copied to a stage while the panel is in use. Otherwise it is prefetched to
// L2.
#pragma once

#include "ops/conv/team.cuh"
#include "ops/conv/team_params.h"
#include "runtime/cuda/mma.cuh"

namespace ng {

// A tile of a team's channels in memory.
template <class T>
struct Slab {
  T* origin;       // The first channel, at the tile's start.
  int64_t stride;  // From one time to the next.
  int channel;     // The first one's number,
  int channels;    // and how many the signal has.
  int begin;       // The times that exist, counted from the tile's start.
  int end;
};

// The slab of a team whose warps each have kMembers channels. `channel` is this warp's first, and times from
// `length` on count as absent.
template <class Team, class T, int kMembers>
__device__ Slab<T> slab_at(const ConvExtent& extent, const SignalRef& signal, int batch, int channel,
                           int64_t start, int64_t length) {
  constexpr int64_t kFar = 1 << 20;
  const int first = channel - kMembers * Team::warp();
  return {signal.at<T>(batch, 0, start) + first,
          signal.time_stride,
          first,
          kMembers * extent.channels.value,
          static_cast<int>(max(-start, -kFar)),
          static_cast<int>(min(length - start, kFar))};
}

// kMembers rows of kRowBytes for each warp of a team, which hold as many neighbouring channels from time
// kFirst to kEnd. These are multiples of 8, as a slab's `begin` is.
//
// All of the team's threads take part in a move, and the caller has the barriers. place(first, time) is the
// byte, in a warp's first row or in another, of the run of 8 samples from that time on; or negative if it has
// no such run.
template <class Team, class T, int kMembers, int kRowBytes, int kFirst, int kEnd>
class Panel {
  static_assert(sizeof(T) == 2 && kRowBytes % 16 == 0);
  static constexpr int kTimes = 8;
  static constexpr int kWidth = Team::kWidth;
  static constexpr bool kStaged = kWidth == kStagedWidth;
  static constexpr int kRows = kMembers * Team::kWarps;
  static constexpr int kAcross = kRows / kWidth;
  static constexpr int kSweep = Team::kThreads / kAcross * kTimes;  // The times that the team moves at once.
  static constexpr int kSkew = panel_skew(kRows, kRowBytes, kWidth);
  using Vector = Packed<uint16_t, kWidth>;
  using Run = Packed<uint16_t, kTimes>;

 public:
  __device__ char* mine(int member) {
    const int row = kMembers * Team::warp() + member;
    return bytes_ + row * kRowBytes + row / kWidth * kSkew;
  }

  // Precedes the gather() of the same slab, and follows that of the one before.
  __device__ void prefetch(const Slab<T>& slab) {
    if constexpr (kStaged) {
      copy_to_stage(slab);
    } else {
      prefetch_lines(slab);
    }
  }

  // Absent times give zeros. Loads in flight take up to kRegisters.
  template <int kRegisters, class Place>
  __device__ void gather(const Slab<T>& slab, Place place) {
    constexpr int kSweeps = ceil_div(kEnd - kFirst, kSweep);
    constexpr int kMost = kStaged ? 1 : kRegisters / kTimes / ceil_div(kWidth, 2);
    constexpr int kBatch = ceil_div(kSweeps, ceil_div(kSweeps, kMost));
    if (kStaged) wait_for_copies();
    const Share share;
    if (share.time >= kSweep) return;
#pragma unroll 1
    for (int first = kFirst + share.time; first < kEnd; first += kBatch * kSweep) {
      Vector vectors[kBatch][kTimes];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) read(slab, share, first + b * kSweep, vectors[b]);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int time = first + b * kSweep;
        if (time >= kEnd) break;
        const int places[] = {place(false, time), place(true, time)};
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          Run run;
#pragma unroll
          for (int w = 0; w < kTimes / 2; ++w)
            run.words[w] = pair(vectors[b][2 * w], vectors[b][2 * w + 1], c);
          if (const int byte = share.pick(places, c); byte >= 0)
            store(bytes_ + share.byte + c * kRowBytes + byte, 0, run);
        }
      }
    }
  }

  // Writes out the times from 0 to kTile that exist.
  template <int kTile, class Place>
  __device__ void scatter(const Slab<T>& slab, Place place) {
    const Share share;
    if (share.time >= kSweep) return;
#pragma unroll 1
    for (int time = share.time; time < min(slab.end, kTile); time += kSweep) {
      const int places[] = {place(false, time), place(true, time)};
      Run runs[kWidth];
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        runs[c] = load<uint16_t, kTimes>(bytes_ + share.byte + c * kRowBytes + share.pick(places, c), 0);
      Vector vectors[kTimes];
#pragma unroll
      for (int t = 0; t < kTimes; ++t) {
        if constexpr (kWidth == 1) {
          vectors[t].element = runs[0].words[t / 2] >> t % 2 * 16;
        } else {
#pragma unroll
          for (int w = 0; w < kWidth / 2; ++w) vectors[t].words[w] = pair(runs[2 * w], runs[2 * w + 1], t);
        }
      }
      for_each_time(slab, share, time, [&](int t, T* address, bool exists) {
        if (exists) store_whole(address, vectors[t]);
      });
    }
  }

 private:
  // Read anew for each move. Otherwise all that follows from it is hoisted out of the kernel's loop, and
  // spilled.
  __device__ static uint32_t thread() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < Team::kThreads);
    return index;
  }

  // A thread's first run. Neighbouring threads take neighbouring channels.
  struct Share {
    uint32_t index = thread();
    int row = index % kAcross * kWidth;
    int time = index / kAcross * kTimes;
    int byte = index % kAcross * (kWidth * kRowBytes + kSkew);

    __device__ int pick(const int (&places)[2], int c) const {
      return row % kMembers == (kMembers - c % kMembers) % kMembers ? places[1] : places[0];
    }
  };

  // Calls visit(t, address, whether it exists) on a thread's 8 vectors from `time` on.
  template <class Visit>
  __device__ static void for_each_time(const Slab<T>& slab, const Share& share, int time, Visit visit) {
    const int count = time < slab.begin ? 0 : min(slab.end, kEnd) - time;
    T* address = slab.origin + time * slab.stride + share.row;
    // Single samples are too many to test one by one.
    if (kWidth == 1 && count >= kTimes) {
#pragma unroll
      for (int t = 0; t < kTimes; ++t, address += slab.stride) visit(t, address, true);
    } else {
#pragma unroll
      for (int t = 0; t < kTimes; ++t, address += slab.stride) visit(t, address, t < count);
    }
  }

  // Only the thread that copied a vector reads it, so the stage needs no barrier.
  __device__ Vector* staged(const Share& share, int time, int t) {
    constexpr int kEach = (kEnd - kFirst) / kTimes * kAcross;
    auto* stage = reinterpret_cast<Vector*>(bytes_ + sizeof(bytes_)) - kTimes * kEach;
    return stage + t * kEach + static_cast<uint32_t>(time - kFirst) / kTimes * kAcross +
           share.index % kAcross;
  }

  __device__ void copy_to_stage(const Slab<T>& slab) {
    const Share share;
#pragma unroll 1
    for (int time = kFirst + share.time; share.time < kSweep && time < kEnd; time += kSweep) {
      for_each_time(slab, share, time, [&](int t, const T* address, bool exists) {
        copy_async(staged(share, time, t), address, exists);
      });
    }
    commit_copies();
  }

  // L2's limit is in requests, so neighbouring teams share out the times, and each asks for whole lines.
  __device__ static void prefetch_lines(const Slab<T>& slab) {
    constexpr int kLine = 128 / sizeof(T);
    constexpr int kTeams = kLine / Team::kWarps;
    constexpr int kOwnTimes = (kEnd - kFirst) / kTeams;
    const int turn = static_cast<uint32_t>(slab.channel) / kRows % kTeams;
#pragma unroll 1
    for (uint32_t i = thread(); i < kOwnTimes * kMembers; i += Team::kThreads) {
      const int time = kFirst + turn * kOwnTimes + static_cast<int>(i / kMembers);
      const int channel = static_cast<int>(i % kMembers) * kLine - turn * kRows;
      if (time >= slab.begin && time < slab.end && slab.channel + channel < slab.channels)
        prefetch_to_l2(slab.origin + time * slab.stride + channel);
    }
  }

  __device__ void read(const Slab<T>& slab, const Share& share, int time, Vector* vectors) {
    for_each_time(slab, share, time, [&](int t, const T* address, bool exists) {
      if constexpr (kStaged) {
        vectors[t] = load<uint16_t, kWidth>(staged(share, time, t), 0);
      } else {
        vectors[t] = exists ? load_for_neighbours(address) : Vector{};
      }
    });
  }

  // A miss brings 256 bytes to L2, which the teams on either side are about to want.
  __device__ static Vector load_for_neighbours(const T* source) {
    Vector v;
    if constexpr (kWidth == 4) {
      asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];"
                   : "=r"(v.words[0]), "=r"(v.words[1])
                   : "l"(source));
    } else if constexpr (kWidth == 2) {
      asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(v.words[0]) : "l"(source));
    } else {
      asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=h"(v.element) : "l"(source));
    }
    return v;
  }

  // The compiler would split a plain store into words.
  __device__ static void store_whole(T* destination, const Vector& v) {
    if constexpr (kWidth == 8) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "r"(v.words[0]),
                   "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3]));
    } else if constexpr (kWidth == 4) {
      asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(destination), "r"(v.words[0]), "r"(v.words[1]));
    } else {
      store(destination, 0, v);
    }
  }

  // Element i of each, as one word.
  template <int N>
  __device__ static uint32_t pair(const Packed<uint16_t, N>& low, const Packed<uint16_t, N>& high, int i) {
    if constexpr (N == 1) {
      return __byte_perm(low.element, high.element, 0x5410);
    } else {
      return __byte_perm(low.words[i / 2], high.words[i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  alignas(16) char bytes_[panel_bytes(kRows, kRowBytes, kWidth, kEnd - kFirst)];
};

}  // namespace ng

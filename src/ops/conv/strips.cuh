// The strips of one signal for all warps of a team. Each warp has a First, and then kMembers - 1 Others for
// the channels that follow its row's. Moves follow the rules of Strip's, with the team's barrier for the
// warp's.
#pragma once

#include "ops/conv/panel.cuh"
#include "ops/conv/strip.cuh"

namespace ng {

template <class Team, class T, class First, class Other = First, int kMembers = 1>
class Strips {
  static constexpr int kFirst = First::kFirst < Other::kFirst ? First::kFirst : Other::kFirst;
  static constexpr int kEnd = First::kEnd > Other::kEnd ? First::kEnd : Other::kEnd;
  using Rows =
      Panel<Team, T, kMembers, (sizeof(First) > sizeof(Other) ? sizeof(First) : sizeof(Other)), kFirst, kEnd>;

 public:
  __device__ First& mine() { return *reinterpret_cast<First*>(rows_.mine(0)); }
  __device__ Other& other(int member) { return *reinterpret_cast<Other*>(rows_.mine(member)); }

  __device__ void prefetch(const Row<T>& row, int64_t start) { rows_.prefetch(slab(row, start)); }

  // Loads in flight take up to kRegisters.
  template <int kRegisters = 32>
  __device__ void fetch(const Row<T>& row, int64_t start) {
    rows_.template gather<kRegisters>(slab(row, start), [](bool first, int time) {
      const bool held =
          first ? time >= First::kFirst && time < First::kEnd : time >= Other::kFirst && time < Other::kEnd;
      return held ? place(first, time) : -1;
    });
  }

  __device__ void store(const Row<T>& row, int64_t start) {
    if (start < 0) {
      mine().store(row, start);
#pragma unroll
      for (int i = 1; i < kMembers; ++i) other(i).store(row.following(i), start);
    } else if (row.signal.now.data != nullptr) {
      __syncthreads();
      rows_.template scatter<kTile<T>>(slab(row, start), place);
    }
  }

 private:
  __device__ static Slab<T> slab(const Row<T>& row, int64_t start) {
    return slab_at<Team, T, kMembers>(row.extent, row.signal.now, row.batch, row.channel, start, row.length);
  }
  __device__ static int place(bool first, int time) {
    return first ? First::place(time) : Other::place(time);
  }

  Rows rows_;
};

template <class T, class First, class Other, int kMembers>
class Strips<Team<1, 1>, T, First, Other, kMembers> {
 public:
  __device__ First& mine() { return first_; }
  __device__ Other& other(int member) { return reinterpret_cast<Other*>(&first_ + 1)[member - 1]; }

  __device__ void prefetch(const Row<T>& row, int64_t start) const {
    row.prefetch(start);
#pragma unroll
    for (int i = 1; i < kMembers; ++i) row.following(i).prefetch(start);
  }

  template <int = 0>
  __device__ void fetch(const Row<T>& row, int64_t start) {
    mine().fetch(row, start);
#pragma unroll
    for (int i = 1; i < kMembers; ++i) other(i).fetch(row.following(i), start);
  }

  __device__ void store(const Row<T>& row, int64_t start) {
    mine().store(row, start);
#pragma unroll
    for (int i = 1; i < kMembers; ++i) other(i).store(row.following(i), start);
  }

 private:
  union {
    First first_;
    char all_[sizeof(First) + (kMembers - 1) * sizeof(Other)];
  };
};

// Waits until each warp can read its strips.
template <class Team>
__device__ void finish_team_fetches() {
  Team::kAlone ? finish_fetches() : __syncthreads();
}

}  // namespace ng

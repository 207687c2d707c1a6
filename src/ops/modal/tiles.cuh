// Moves the tiles of a span between memory and four rows in shared memory: the three of x, and the gradient
// of y.
#pragma once

#include "ops/conv/panel.cuh"
#include "ops/modal/span.cuh"

namespace ng {

// Sets of those rows.
inline constexpr int kPostGate = 0b0001;
inline constexpr int kProduct = 0b0110;
inline constexpr int kGradient = 0b1000;

// For a lone warp, with time innermost. Whole tiles move in Units, uint4 or uint32_t, if the rows are aligned
// to them.
template <class Scanner, int kTaps, class Unit>
class RowTiles {
 public:
  using Span = ng::Span<Scanner, kTaps, Team<1, 1>>;
  using T = typename Span::T;
  using Rows = TileRow<T>*;
  // The start of the block's shared memory.
  struct Memory {};
  static constexpr int kResultRow = 0;  // Where y is left.

  __device__ RowTiles(const ModalMixerParams& p, const Span& span)
      : p_(p),
        span_(span),
        x_(p.x.at<T>(span.batch, 3 * span.channel)),
        y_(p.y.at<T>(span.batch, span.channel)),
        grad_x_(p.grad_x.at<T>(span.batch, 3 * span.channel)) {}

  // Calls visit(tile, rows) on `count` tiles, from `first` in steps of kStep, while it fetches the next.
  template <int kSignals, int kStep, class Visit>
  __device__ void for_each(int first, int count, Visit visit) const {
    __shared__ __align__(128) TileRow<T> stages[2][kSignals & kGradient ? 4 : 3];
#pragma unroll 1
    for (int i = -1; i < count; ++i) {
      __syncwarp();
      if (i + 1 < count) fetch<kSignals>(stages[(i + 1) & 1], first + (i + 1) * kStep);
      commit_copies();
      if (i < 0) continue;
      wait_for_copies<1>();
      __syncwarp();
      visit(first + i * kStep, stages[i & 1]);
    }
    __syncwarp();
  }

  __device__ void store_result(Rows rows, int tile) const { flush<1>(rows, tile, y_, 0); }
  // From the rows of x.
  __device__ void store_gradient(Rows rows, int tile) const {
    flush<3>(rows, tile, grad_x_, p_.grad_x.channel_stride);
  }

 private:
  template <int kSignals>
  __device__ void fetch(Rows rows, int tile) const {
    const int64_t first = int64_t{tile} * kModalTile;
    const bool with_past = Span::kPast > 0 && tile > 0;
    if (moves_in_units(tile)) {
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (kSignals >> i & 1)
          rows[i].template fetch_whole<Unit>(x_ + i * p_.x.channel_stride + first, with_past);
      }
      if (kSignals & kGradient) rows[3].template fetch_whole<Unit>(y_ + first, false);
    } else {
#pragma unroll 1
      for (int i = 0; kSignals >> i != 0; ++i) {
        if (kSignals >> i & 1)
          rows[i].fetch((i < 3 ? x_ + i * p_.x.channel_stride : y_) + first, span_.count(tile),
                        with_past && i < 3);
      }
    }
    if (tile == 0) span_.add_history(rows);
  }

  // Writes a tile of kCount rows, which lie `stride` apart.
  template <int kCount>
  __device__ void flush(Rows rows, int tile, T* first_row, int64_t stride) const {
    T* destination = first_row + int64_t{tile} * kModalTile;
    __syncwarp();
    if (moves_in_units(tile)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rows[i].template flush_whole<Unit>(destination + i * stride);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) rows[i].flush(destination + i * stride, span_.count(tile));
  }

  __device__ bool moves_in_units(int tile) const {
    return (sizeof(Unit) == 16 || p_.alignment >= sizeof(Unit)) && span_.count(tile) == kModalTile;
  }

  const ModalMixerParams& p_;
  const Span& span_;
  const T* x_;
  T* y_;
  T* grad_x_;
};

// The same for a team, with channels innermost.
template <class Scanner, int kTaps, class Team>
class TeamTiles {
 public:
  using Span = ng::Span<Scanner, kTaps, Team>;
  using T = typename Span::T;
  struct Memory {
    Panel<Team, T, 3, sizeof(TileRow<T>), -kModalRun, kModalTile> x;
    Panel<Team, T, 1, sizeof(TileRow<T>), 0, kModalTile> y;
  };
  struct Rows {
    __device__ TileRow<T>& operator[](int i) const {
      return *reinterpret_cast<TileRow<T>*>(i < 3 ? memory().x.mine(i) : memory().y.mine(0));
    }
  };
  static constexpr int kResultRow = 3;

  __device__ TeamTiles(const ModalMixerParams& p, const Span& span) : p_(p), span_(span) {}

  template <int kSignals, int kStep, class Visit>
  __device__ void for_each(int first, int count, Visit visit) const {
    auto& [x, y] = memory();
#pragma unroll 1
    for (int i = -1; i < count; ++i) {
      const int tile = first + i * kStep;
      if (i >= 0) {
        x.template gather<kLoadRegisters>(slab<3>(p_.x, tile), place);
        if (kSignals & kGradient) y.template gather<kLoadRegisters>(slab<1>(p_.y, tile), place);
      }
      if (i + 1 < count) {
        x.prefetch(slab<3>(p_.x, tile + kStep));
        if (kSignals & kGradient) y.prefetch(slab<1>(p_.y, tile + kStep));
      }
      __syncthreads();
      if (i < 0) continue;
      if (tile == 0) span_.add_history(Rows{});
      __syncwarp();
      visit(tile, Rows{});
      __syncthreads();
    }
  }

  __device__ void store_result(Rows, int tile) const {
    __syncthreads();
    memory().y.template scatter<kModalTile>(slab<1>(p_.y, tile), place);
  }

  __device__ void store_gradient(Rows, int tile) const {
    __syncthreads();
    memory().x.template scatter<kModalTile>(slab<3>(p_.grad_x, tile), place);
  }

 private:
  static constexpr int kLoadRegisters = 64;

  __device__ static int place(bool, int time) { return TileRow<T>::byte_of(time); }

  __device__ static Memory& memory() { return Team::template shared<Memory>(); }

  template <int kMembers>
  __device__ Slab<T> slab(const SignalRef& signal, int tile) const {
    return slab_at<Team, T, kMembers>(p_.extent, signal, span_.batch, kMembers * span_.channel,
                                      int64_t{tile} * kModalTile, p_.extent.length);
  }

  const ModalMixerParams& p_;
  const Span& span_;
};

// The shared memory of a sweep that needs only a scanner.
template <class Tiles>
struct SweepMemory : Tiles::Memory {
  typename Tiles::Span::Scanner::Shared scanners[Tiles::Span::Team::kWarps];
};

// The blocks that a multiprocessor is to hold.
template <class Span>
constexpr int resident_blocks(bool backward) {
  return ceil_div(Span::Scanner::resident_warps(backward), Span::Team::kWarps);
}

// Whether the host gives a team room for this.
template <class Span, class Memory>
constexpr bool has_room(bool backward) {
  using Team = typename Span::Team;
  if constexpr (Team::kAlone) {
    return true;
  } else {
    return sizeof(Memory) <= modal_team_bytes(Team::kWarps, Team::kWidth, Span::Scanner::kSetCount, backward);
  }
}

}  // namespace ng

// Scans a tile in plain arithmetic, for FP32, FP64 and any number of modes.
//
// A lane holds 16 samples in a row. For each mode it finds what they add to the state, the warp chains these
// sums, and the lane runs the recurrence from the state that reaches it: three multiply-adds a sample and
// mode in forward, and nine in backward. The carried modes stay in global memory, where there is room for
// all.
#pragma once

#include "ops/modal/tile_row.cuh"

namespace ng {

template <class T>
class LaneScanner {
  using R = Real<T>;
  static constexpr int kEach = 2 * kModalRun;

  struct Mode {
    Vector<R, 8> over_lanes;   // The decay over 0 to 7 lanes,
    Vector<R, 4> over_octets;  // and over 0, 8, 16 and 24.
    R pole;
    R residue;
    R carried;
    R checkpoint;
  };

 public:
  using Element = T;
  class Gradient;

  // For 32 modes at a time.
  struct Shared {
    Mode modes[kWarpSize];
    R added[kWarpSize];  // What the tile adds to each carried value.
  };

  static constexpr int resident_warps(bool backward) { return (backward ? 12 : 16) * 4 / sizeof(R); }
  __device__ static int run(int r) { return 2 * lane() + r; }

  // Takes a value from each of the lane's runs, and returns those of the runs after them. The tile's first
  // run stands for the one after its last.
  __device__ static Vector<R, 2> from_next_runs(R first, R second) {
    return {second, __shfl_sync(kWholeWarp, first, (lane() + 1) % kWarpSize)};
  }

  __device__ LaneScanner(const ModalMixerParams& p, int channel, Shared& shared, R* room_for_carry)
      : modes_(p.modes),
        channel_(channel),
        shared_(shared),
        carry_(room_for_carry),
        skip_(p.skip.at<R>(channel)) {}

  // The modes, or their gradient, at the edge between the tiles that are done and the others.
  __device__ R* carry() const { return carry_; }

  // Moves the carry to the end of the tile, and returns z if kOutput.
  template <bool kOutput>
  __device__ Samples<R> advance(const Samples<R>& u) {
    Samples<R> z = u * skip_;
    for_each_mode(
        nullptr,
        [&](int m, const Mode& mode) {
          R s = chain<false>(mode, horner<false>(mode.pole, u), mode.carried, &shared_.added[m]);
          if constexpr (kOutput) {
#pragma unroll
            for (int k = 0; k < kEach; ++k) {
              s = mode.pole * s + u[k];
              z[k] += mode.residue * s;
            }
          }
        },
        [](int) {});
    return z;
  }

  // Moves the carried gradient to the start of the tile.
  __device__ void retreat(const Samples<R>& grad_z) {
    for_each_mode(nullptr, [&](int m, const Mode& mode) { chain_back(m, mode, grad_z); }, [](int) {});
  }

 private:
  template <bool kBack>
  __device__ static R horner(R pole, const Samples<R>& values) {
    R sum = values[kBack ? kEach - 1 : 0];
#pragma unroll
    for (int k = 1; k < kEach; ++k) sum = pole * sum + values[kBack ? kEach - 1 - k : k];
    return sum;
  }

  // Takes what each lane adds, and the value at the tile's edge. Returns the value that reaches this lane.
  template <bool kBack>
  __device__ static R chain(const Mode& mode, R sum, R at_edge, R* added) {
    const int position = kBack ? kWarpSize - 1 - lane() : lane();
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const R earlier = from_earlier_lane<kBack>(sum, distance);
      if (position >= distance)
        sum += (distance < 8 ? mode.over_lanes[distance] : mode.over_octets[distance / 8]) * earlier;
    }
    if (added != nullptr && position == kWarpSize - 1) *added = sum;
    const R earlier = from_earlier_lane<kBack>(sum, 1);
    return position == 0 ? at_edge
                         : mode.over_lanes[position % 8] * mode.over_octets[position / 8] * at_edge + earlier;
  }

  __device__ R chain_back(int m, const Mode& mode, const Samples<R>& grad_z) {
    return chain<true>(mode, mode.residue * mode.pole * horner<true>(mode.pole, grad_z), mode.carried,
                       &shared_.added[m]);
  }

  // The warp calls visit(index in Shared, mode), and then one lane calls conclude(mode's number).
  template <class Visit, class Conclude>
  __device__ void for_each_mode(const R* checkpoint, Visit visit, Conclude conclude) {
    for (int first = 0; first < modes_.count(); first += kWarpSize) {
      const int count = min(modes_.count() - first, kWarpSize);
      const int own = first + lane();
      Mode& mode = shared_.modes[lane()];
      if (lane() < count) {
        if (first != prepared_) prepare(mode, own);
        mode.carried = carry_[own];
        if (checkpoint != nullptr) mode.checkpoint = checkpoint[own];
      }
      prepared_ = first;
      __syncwarp();
#pragma unroll 2
      for (int m = 0; m < count; ++m) visit(m, shared_.modes[m]);
      __syncwarp();
      if (lane() < count) {
        carry_[own] = over_tile_(mode.carried, shared_.added[lane()]);
        conclude(own);
      }
    }
  }

  __device__ void prepare(Mode& mode, int number) {
    const R log_pole = modes_.log_pole<R>(channel_, number);
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      mode.over_lanes[i] = power(log_pole, kEach * i);
      if (i < 4) mode.over_octets[i] = power(log_pole, 8 * kEach * i);
    }
    mode.pole = exp(log_pole);
    mode.residue = modes_.residue<R>(channel_, number);
    over_tile_ = Decay<R>(log_pole, kModalTile);
  }

  const ModesRef& modes_;
  int channel_;
  Shared& shared_;
  R* carry_;
  R skip_;
  int prepared_ = -1;  // The first of the modes that Shared describes.
  Decay<R> over_tile_;
};

template <class T>
class LaneScanner<T>::Gradient {
 public:
  struct Shared {
    R sums[2][kWarpSize];
  };

  __device__ Gradient(LaneScanner& scanner, Shared& shared, R* room_for_sums)
      : scanner_(scanner), shared_(shared), sums_(room_for_sums) {}

  // The sums that it adds to. They are whole after finish().
  __device__ R* log_poles() const { return sums_; }
  __device__ R* residues() const { return sums_ + scanner_.modes_.count(); }

  __device__ void expect(const R* checkpoint) { checkpoint_ = checkpoint; }
  __device__ void clear() { skip_ = 0; }

  // Takes the tile of the expected checkpoint, and then expects `next_checkpoint`. Calls use(z), moves the
  // carried gradient to the start of the tile, and returns the gradient of u.
  template <class Use>
  __device__ Samples<R> differentiate(const Samples<R>& u, const Samples<R>& grad_z, const R* next_checkpoint,
                                      Use use) {
    Samples<R> z = u * scanner_.skip_;
    Samples<R> grad_u = grad_z * scanner_.skip_;
#pragma unroll
    for (int k = 0; k < kEach; ++k) skip_ += grad_z[k] * u[k];

    const auto visit = [&](int m, const Mode& mode) {
      const R pole = mode.pole;
      const R residue = mode.residue;
      R grad_s = scanner_.chain_back(m, mode, grad_z);
      R s = chain<false>(mode, horner<false>(pole, u), mode.checkpoint, nullptr);
      R before[kEach];
      R grad_residue = 0;
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        before[k] = s;
        s = pole * s + u[k];
        z[k] += residue * s;
        grad_residue += grad_z[k] * s;
      }
      R grad_pole = 0;
#pragma unroll
      for (int k = kEach - 1; k >= 0; --k) {
        grad_s = (k == kEach - 1 ? 1 : pole) * grad_s + residue * grad_z[k];
        grad_u[k] += grad_s;
        grad_pole += grad_s * before[k];
      }
      const R sum = sum_pair(pole * grad_pole, grad_residue);
      if (lane() % kHalfWarp == 0) shared_.sums[lane() / kHalfWarp][m] = sum;
    };
    scanner_.for_each_mode(checkpoint_, visit, [&](int number) {
      log_poles()[number] += shared_.sums[0][lane()];
      residues()[number] += shared_.sums[1][lane()];
    });
    expect(next_checkpoint);
    use(z);
    return grad_u;
  }

  // Returns the gradient of the skip in lane 0.
  __device__ R finish() const { return warp_reduce<Sum>(skip_); }

 private:
  LaneScanner& scanner_;
  Shared& shared_;
  R* sums_;
  const R* checkpoint_ = nullptr;
  R skip_ = 0;
};

}  // namespace ng

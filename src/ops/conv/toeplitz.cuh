// Up to kTaps taps of a filter as a Toeplitz matrix on tensor cores, for 16-bit types.
//
// A tile is seen as 16 segments of 64 samples, which are the rows of the left operand. The right one is the
// matrix, whose 8x8 blocks repeat along diagonals and so fit in kTaps / 8 + 1 registers. One channel fills
// the product, so filters need not be grouped, and each block of samples that is loaded serves eight
// products.
//
// FP16 taps are scaled so that their sizes add up to nearly the top of its range. Sums are left in that
// scale.
#pragma once

#include "ops/conv/scale.cuh"
#include "ops/conv/strip.cuh"

namespace ng {

// The matrix is held ready for the direction kHeldForFuture, and transposed on use for the other.
template <class T, int kTaps, bool kHeldForFuture>
class Toeplitz {
  static_assert(kTaps % 16 == 0 && sizeof(T) == 2);
  static constexpr int kSegment = kTile<T> / 16;
  static constexpr int kColumns = kSegment / 8;  // Of blocks, in a segment.
  static constexpr int kReach = kTaps / 8;

 public:
  struct Shared {
    T taps[8 + kTaps + 8];
  };
  struct Sums {
    Floats<4> columns[kColumns];
  };
  // Element [i, c] is the sum of own[t + c] * later[t + i] over every eighth t. Its diagonals add up to taps.
  struct Gradient {
    Floats<4> rows[kTaps / 16 + 1];
  };
  // Those sums: a lane has one of each 32 taps.
  using Totals = Values<float, ceil_div(kReach, 4)>;

  __device__ explicit Toeplitz(Shared& shared) : shared_(shared) {}

  // Takes the taps from `first_tap` on, and adds `skip` to the first. Those from 0 on set the whole filter's
  // scale.
  __device__ void load(const FilterRef& filter, uint32_t channel, int64_t first_tap, float skip = 0) {
    constexpr int kOwn = ceil_div(8 + kTaps + 8, kWarpSize);
    Floats<kOwn> own;
    float size = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int j = i * kWarpSize + lane() - 8;
      const float tap = j >= 0 && j < kTaps ? filter.at<float>(channel, first_tap + j) : 0.0F;
      own[i] = j == 0 ? tap + skip : tap;
      size += fabsf(own[i]);
    }
    if (Scale<T>::kNeeded && first_tap == 0) {
      for (int64_t j = kTaps + lane(); kTaps == kMostTapsAtOnce && j < filter.taps; j += kWarpSize)
        size += fabsf(filter.at<float>(channel, j));
      scale_ = Scale<T>(warp_reduce<Sum>(size));
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int place = i * kWarpSize + lane();
      if (place < 8 + kTaps + 8) store_one<T>(shared_.taps, place, own[i] * scale_.factor());
    }
    __syncwarp();
    constexpr int kSign = kHeldForFuture ? 1 : -1;
    const T* taps = shared_.taps + 8 + (kHeldForFuture ? 0 : kTaps) + kSign * (2 * (lane() % 4) - lane() / 4);
#pragma unroll
    for (int i = 0; i <= kReach; ++i)
      blocks_[i] = taps[kSign * 8 * i].bits | taps[kSign * (8 * i + 1)].bits << 16;
    __syncwarp();
  }

  // What a sum of 1 stands for. No sum is over Scale<T>::kLimit times the largest sample, if T needs a scale.
  __device__ float unit() const { return scale_.unit(); }

  // sums[t] += the sum over j of w[j] * x[t - j], or of w[j] * x[t + j] if kFuture.
  template <bool kFuture, class Source>
  __device__ void add(Sums& sums, Source& x, none) const {
    Words<kReach + 2> blocks{};
#pragma unroll
    for (int i = 0; i <= kReach; ++i) {
      blocks[i] = kFuture == kHeldForFuture ? blocks_[i] : transpose_block(blocks_[kReach - i]);
    }
    sweep<false>(x, kFuture ? 0 : -kReach, [&](const Words<4>& samples, int n, int distance) {
      mma<T>(sums.columns[n], samples, blocks[distance], blocks[distance + 1]);
    });
  }

  template <class Destination, class Function>
  __device__ void write(const Sums& sums, Destination& y, none, Function finish) const {
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats<4>& sum = sums.columns[n];
        T* pair = y.at(8 * n) + padded(2 * kSegment) / 2 * (lane() / 4 + 8 * half) + 2 * (lane() % 4);
        *reinterpret_cast<uint32_t*>(pair) = pack_pair<T>(finish(sum[2 * half]), finish(sum[2 * half + 1]));
      }
    }
  }

  // gradient[j] += the sum over the tile of own[t] * later[t + j]. Segments are the inner dimension.
  template <class Own, class Later>
  __device__ void correlate(Gradient& gradient, Own& own, Later& later, none) const {
    const int row = padded(2 * kSegment) / 2 * (lane() % 16) + 8 * (lane() / 16);
    Words<4> owns[kColumns / 2];
#pragma unroll
    for (int n = 0; n < kColumns; n += 2) owns[n / 2] = load_blocks<true>(own.at(8 * n) + row);
    sweep<true>(later, 0, [&](const Words<4>& samples, int n, int distance) {
      mma<T>(gradient.rows[distance / 2], samples, owns[n / 2][n % 2 * 2], owns[n / 2][n % 2 * 2 + 1]);
    });
  }

  __device__ static Totals fold(const Gradient& gradient) {
    Totals totals;
#pragma unroll
    for (int first = 0; first < kReach; first += 4) {
      // Each row of a block gets its tap's terms, from two columns to a lane.
      Floats<4> sums{};
#pragma unroll
      for (int block = first; block < min(first + 4, kReach); ++block) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const int c = 2 * (lane() % 4) + e;
          const float here = gradient.rows[block / 2][block % 2 * 2 + e];
          const float below = gradient.rows[(block + 1) / 2][(block + 1) % 2 * 2 + e];
          const float term = __shfl_sync(kWholeWarp, lane() / 4 >= c ? here : below, lane() + 4 * c);
          sums[block - first] = e == 0 ? term : sums[block - first] + term;
        }
      }
      totals[first / 4] = share_out(share_out(sums[0], sums[1], 1), share_out(sums[2], sums[3], 1), 2);
    }
    return totals;
  }

  // Calls put(tap, sum) in one lane for each tap.
  template <class Function>
  __device__ static void flush(const Totals& totals, Function put) {
#pragma unroll
    for (int first = 0; first < kReach; first += 4) {
      const int tap = 8 * (first + lane() % 4) + lane() / 4;
      if (tap < kTaps) put(tap, totals[first / 4]);
    }
  }

 private:
  // Of two lanes `distance` apart, the first gets the sum of their `low` and the second that of their `high`.
  __device__ static float share_out(float low, float high, int distance) {
    const bool second = (lane() & distance) != 0;
    return (second ? high : low) + __shfl_xor_sync(kWholeWarp, second ? low : high, distance);
  }

  // Two columns of blocks: with the segments as rows, or transposed.
  template <bool kTransposed, class Source>
  __device__ static Words<4> load_columns(Source& x, int left, int right) {
    const int segment = kTransposed ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    const int is_right = kTransposed ? lane() / 8 % 2 : lane() / 16;
    const auto apart = static_cast<int>(x.at(8 * right) - x.at(8 * left));
    return load_blocks<kTransposed>(x.at(8 * left) + (padded(2 * kSegment) / 2 * segment + is_right * apart));
  }

  // Calls use(columns first + n + distance and the next, n, distance) for each column n of the tile and each
  // even distance up to kReach. Loading each column twice costs less than moving it between operands'
  // registers.
  template <bool kTransposed, class Source, class Function>
  __device__ static void sweep(Source& x, int first, Function use) {
#pragma unroll
    for (int i = 0; i < kReach + kColumns; ++i) {
      // The column past the strip meets no tap, so any will do.
      const Words<4> samples =
          load_columns<kTransposed>(x, first + i, first + min(i + 1, kReach + kColumns - 1));
#pragma unroll
      for (int n = i % 2; n < kColumns; n += 2) {
        if (i >= n && i - n <= kReach) use(samples, n, i - n);
      }
    }
  }

  Shared& shared_;
  Scale<T> scale_;
  Words<kReach + 1> blocks_;  // Those that a column of results has for its inputs, the earliest first.
};

}  // namespace ng

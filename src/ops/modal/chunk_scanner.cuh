// Scans a tile on tensor cores, for FP16 and BF16 and up to kSets * 16 modes. LaneScanner describes the
// members.
//
// With p the poles, R the residues and h the filter, a chunk that starts from state s has
//
//   z[i] = sum of h[i - j] * u[j] + sum over the modes of R * p^(i + 1) * s
//   s'   = p^32 * s + sum of p^(31 - j) * u[j]
//
// The sums are matrix products over the tile's 16 chunks, and the recurrence is a scan in FP32 across the
// lanes.
#pragma once

#include "core/math.h"
#include "ops/modal/chunk_products.cuh"

namespace ng {

template <class T, int kSets>
class ChunkScanner {
  static constexpr int kModes = kSets * kModalSet;
  using Four = Vector<float, 4>;

  // One value for each mode.
  struct alignas(16) PerMode {
    float values[kModes];

    __device__ Four& own(int set) { return reinterpret_cast<Four*>(values)[4 * set + lane() % 4]; }
  };

 public:
  using Element = T;
  static constexpr int kSetCount = kSets;
  class Gradient;

  struct Shared {
    ModeTable powers[kSets];
    ToeplitzTable toeplitz;
    PerMode over_chunks[4];  // The decay over 1, 2, 4 and 8.
    PerMode gains;           // R * p
    PerMode log_poles;
    PerMode residues;
    PerMode carry;
    float filter[kChunk];
  };

  static constexpr int resident_warps(bool backward) { return backward ? 8 : kSets > 1 ? 12 : 16; }
  __device__ static int run(int r) { return 8 * (lane() / 4) + 4 * r + lane() % 4; }

  __device__ static Vector<float, 2> from_next_runs(float first, float second) {
    const bool starts_chunk = lane() % 4 == 0;
    return {__shfl_sync(kWholeWarp, starts_chunk ? second : first, lane() + 1, 4),
            __shfl_sync(kWholeWarp, starts_chunk ? first : second, lane() + 1)};
  }

  __device__ ChunkScanner(const ModalMixerParams& p, int channel, Shared& shared, float*)
      : shared_(shared), count_(p.modes.count()) {
    const float skip = p.skip.at<float>(channel);
#pragma unroll 1
    for (int m = lane(); m < kModes; m += kWarpSize) {
      const float log_pole = m < count_ ? p.modes.log_pole<float>(channel, m) : -1.0F;
      const float residue = m < count_ ? p.modes.residue<float>(channel, m) : 0.0F;
#pragma unroll
      for (int i = 0; i < 4; ++i) shared.over_chunks[i].values[m] = power(log_pole, kChunk << i);
      shared.gains.values[m] = residue * exp(log_pole);
      shared.log_poles.values[m] = log_pole;
      shared.residues.values[m] = residue;
      shared.carry.values[m] = 0;
    }
    __syncwarp();
    const int lag = ModeTable::own_sample();
    float tap = lag == 0 ? skip : 0.0F;
#pragma unroll 1
    for (int set = 0; set < kSets; ++set) {
      const auto values = powers(set, lag);
      shared.powers[set].fill(values);
#pragma unroll
      for (int m = 0; m < kModalSet; ++m) tap += shared.residues.values[set * kModalSet + m] * values[m];
    }
    shared.filter[lag] = tap;
    __syncwarp();
    shared.toeplitz.fill(shared.filter);
  }

  __device__ float* carry() const { return shared_.carry.values; }

  template <bool kOutput>
  __device__ Samples<float> advance(const Samples<float>& samples) {
    const ChunkSamples u(samples);
    ChunkSums z;
    if constexpr (kOutput) shared_.toeplitz.template convolve<false>(u, z);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const ChunkModes s =
          chain<false, true>(set, shared_.powers[set].template gather<true>(u), shared_.carry);
      if constexpr (kOutput) shared_.powers[set].template scatter<false>(amplified(set, s), z);
    }
    return z.samples();
  }

  __device__ void retreat(const Samples<float>& samples) {
    const ChunkSamples grad_z(samples);
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      chain<true, true>(set, amplified(set, shared_.powers[set].template gather<false>(grad_z)),
                        shared_.carry);
  }

 private:
  __device__ Vector<float, kModalSet> powers(int set, int exponent) const {
    Vector<float, kModalSet> values;
#pragma unroll
    for (int m = 0; m < kModalSet; ++m)
      values[m] = fast_exp(shared_.log_poles.values[set * kModalSet + m] * exponent);
    return values;
  }

  __device__ ChunkModes amplified(int set, const ChunkModes& modes) const {
    const Four gains = shared_.gains.own(set);
    return {modes.at[0] * gains, modes.at[1] * gains};
  }

  // Takes what each chunk adds, and returns the values that reach each from the tile's edge. With kCarries,
  // the values that leave the tile replace those at its edge.
  template <bool kBack, bool kCarries>
  __device__ ChunkModes chain(int set, const ChunkModes& added, PerMode& edge) const {
    constexpr int kNear = kBack ? 1 : 0;
    const int position = kBack ? 7 - lane() / 4 : lane() / 4;
    const Four at_edge = edge.own(set);
    const Four over_one = shared_.over_chunks[0].own(set);
    const auto from_earlier = [](const Four& values, int pairs) {
      Four result;
#pragma unroll
      for (int m = 0; m < 4; ++m) result[m] = from_earlier_lane<kBack>(values[m], 4 * pairs);
      return result;
    };

    Four sums = over_one * added.at[kNear] + added.at[1 - kNear];
#pragma unroll
    for (int step = 0; step < 3; ++step) {
      const Four decay = shared_.over_chunks[step + 1].own(set);
      if (step == 0 && position == 0) sums = decay * at_edge + sums;
      const Four earlier = from_earlier(sums, 1 << step);
      if (position >= 1 << step) sums = decay * earlier + sums;
    }
    ChunkModes reaching;
    reaching.at[kNear] = from_earlier(sums, 1);
    if (position == 0) reaching.at[kNear] = at_edge;
    reaching.at[1 - kNear] = over_one * reaching.at[kNear] + added.at[kNear];
    if constexpr (kCarries) {
      __syncwarp();
      if (position == 7) edge.own(set) = sums;
    }
    return reaching;
  }

  Shared& shared_;
  int count_;
};

// With g the gradient of z, and a that of the state s' that leaves a chunk:
//
//   gradient of s     = p^32 * a + R * p * F,                    F = sum of p^i * g[i]
//   gradient of u[j]  = sum of h[i - j] * g[i] + sum over the modes of p^(31 - j) * a
//   gradient of R     = p * F * s
//   gradient of log p = R * p * s * (F + sum of i * p^i * g[i])
//                       + a * (32 * p^32 * s + sum of (31 - j) * p^(31 - j) * u[j])
//
// The last two also get what flows through the 32 taps of h, once, at the end.
template <class T, int kSets>
class ChunkScanner<T, kSets>::Gradient {
 public:
  struct Shared {
    union {
      ModeTable ramps[kSets];  // i * p^i
      LagSums::Scratch scratch;
    };
    PerMode checkpoint;
    PerMode log_poles;
    PerMode residues;
  };

  __device__ Gradient(ChunkScanner& scanner, Shared& shared, float*) : scanner_(scanner), shared_(shared) {
    const int lag = ModeTable::own_sample();
#pragma unroll 1
    for (int set = 0; set < kSets; ++set)
      shared.ramps[set].fill(scanner.powers(set, lag) * static_cast<float>(lag));
  }

  __device__ float* log_poles() const { return shared_.log_poles.values; }
  __device__ float* residues() const { return shared_.residues.values; }

  // The load has a whole tile's time to arrive.
  __device__ void expect(const float* checkpoint) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i)
      expected_[i] = own_mode(i) < scanner_.count_ ? checkpoint[own_mode(i)] : 0.0F;
  }

  __device__ void clear() {
    lags_ = {};
#pragma unroll
    for (int set = 0; set < kSets; ++set) through_residues_[set] = through_poles_[set] = {};
  }

  template <class Use>
  __device__ Samples<float> differentiate(const Samples<float>& u_samples, const Samples<float>& grad_samples,
                                          const float* next_checkpoint, Use use) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (own_mode(i) < kModes) shared_.checkpoint.values[own_mode(i)] = expected_[i];
    }
    expect(next_checkpoint);
    __syncwarp();

    auto& tables = scanner_.shared_;
    const ChunkSamples u(u_samples);
    const ChunkSamples grad_z(grad_samples);
    lags_.add(grad_z, u);
    ChunkSums z;
    ChunkSums grad_u;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const ModeTable& powers = tables.powers[set];
      const ChunkModes f = powers.gather<false>(grad_z);
      const ChunkModes s =
          scanner_.template chain<false, false>(set, powers.gather<true>(u), shared_.checkpoint);
      const ChunkModes a = scanner_.template chain<true, true>(set, scanner_.amplified(set, f), tables.carry);
      const ChunkModes amplified = scanner_.amplified(set, s);

      const ChunkModes ramp_of_grad = shared_.ramps[set].template gather<false>(grad_z);
      const ChunkModes ramp_of_u = shared_.ramps[set].template gather<true>(u);
      const Four slope = tables.over_chunks[0].own(set) * static_cast<float>(kChunk);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        through_residues_[set] = f.at[r] * s.at[r] + through_residues_[set];
        through_poles_[set] = amplified.at[r] * ramp_of_grad.at[r] + through_poles_[set];
        through_poles_[set] = a.at[r] * (slope * s.at[r] + ramp_of_u.at[r]) + through_poles_[set];
      }
      powers.scatter<false>(amplified, z);
      powers.scatter<true>(a, grad_u);
    }
    tables.toeplitz.template convolve<false>(u, z);
    tables.toeplitz.template convolve<true>(grad_z, grad_u);
    use(z.samples());
    return grad_u.samples();
  }

  __device__ float finish() {
    auto& tables = scanner_.shared_;
    const float grad_tap = lags_.total(shared_.scratch);
    tables.filter[lane()] = grad_tap;
    // The tables are no longer needed.
    PerMode& residue_sums = tables.over_chunks[0];
    PerMode& pole_sums = tables.over_chunks[1];
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      sum_over_chunks(through_residues_[set], residue_sums.own(set));
      sum_over_chunks(through_poles_[set], pole_sums.own(set));
    }
    __syncwarp();
#pragma unroll 1
    for (int m = lane(); m < scanner_.count_; m += kWarpSize) {
      const float pole = exp(tables.log_poles.values[m]);
      float value = 0;  // Of the polynomial whose coefficients are the taps' gradients,
      float slope = 0;  // and its derivative.
#pragma unroll
      for (int lag = kChunk - 1; lag >= 0; --lag) {
        slope = pole * slope + value;
        value = pole * value + tables.filter[lag];
      }
      residues()[m] += pole * residue_sums.values[m] + value;
      log_poles()[m] += tables.gains.values[m] * (residue_sums.values[m] + slope) + pole_sums.values[m];
    }
    return grad_tap;
  }

 private:
  static constexpr int kOwned = ceil_div(kModes, kWarpSize);
  __device__ static int own_mode(int i) { return i * kWarpSize + lane(); }

  __device__ static void sum_over_chunks(Four values, Four& sums) {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2)
        values[m] += __shfl_xor_sync(kWholeWarp, values[m], distance);
    }
    if (lane() < 4) sums = values;
  }

  ChunkScanner& scanner_;
  Shared& shared_;
  float expected_[kOwned];
  LagSums lags_;
  Four through_residues_[kSets] = {};  // The sum of F * s.
  Four through_poles_[kSets] = {};
};

}  // namespace ng

// Softmax over tiles of scores, and its gradient.
#pragma once

#include "core/math.h"
#include "ops/attention/attention_scores.cuh"

namespace ng::tiled {

// A weight is exp(score - level). Without kAdjusted a tile holds bare dot products, and levels count in
// powers of two, so that a weight takes one FMA and one ex2.
template <class C>
struct Levels {
  static constexpr bool kNatural = C::has(kAdjusted);
  static constexpr float kDoubling = kNatural ? 1 / kLog2E : 1;

  __device__ static float of_tile(const AttentionParams& p, float x) {
    return kNatural ? x : x * (p.scale * kLog2E);
  }
  __device__ static float of_score(float score) { return kNatural ? score : score * kLog2E; }
  __device__ static float to_score(float level) { return kNatural ? level : level * (1 / kLog2E); }
  __device__ static float exp(float level) { return kNatural ? fast_exp(level) : fast_exp2(level); }
  __device__ static float weight(const AttentionParams& p, float x, float level) {
    return exp(kNatural ? x - level : fmaf(x, p.scale * kLog2E, -level));
  }
};

// What to subtract from a row's scores. That of a row which has seen nothing must not make NaN of -inf.
__device__ inline float finite_or_zero(float reference) {
  return reference == -infinity() ? 0.0F : reference;
}

// Adds `other` to `totals`. Returns the factors for the weighted sums of each.
__device__ inline Floats<2> merge(RowTotals& totals, const RowTotals& other) {
  const float reference = fmaxf(totals.reference, other.reference);
  const Floats<2> factors{fast_exp(totals.reference - finite_or_zero(reference)),
                          fast_exp(other.reference - finite_or_zero(reference))};
  totals = {reference, totals.sum * factors[0] + other.sum * factors[1],
            fmaxf(totals.highest, other.highest)};
  return factors;
}

__device__ inline RowTotals no_keys() { return {-infinity(), 0, -infinity()}; }

// Ends the query in `row`, which has seen all its keys. Returns the factor that turns its weighted sums into
// `out`.
__device__ inline float conclude(const AttentionParams& p, int sequence, int head, int row, RowTotals totals,
                                 bool reports) {
  float factor = p.rate.keep_scale;
  if (p.sinks != nullptr) factor *= merge(totals, {p.sinks[head], 1, -infinity()})[0];
  if (reports) {
    const int64_t index = p.row_of(sequence, head, row);
    if (p.log_sum_exp != nullptr) p.log_sum_exp[index] = totals.reference + logf(totals.sum);
    if (p.row_max != nullptr) p.row_max[index] = totals.highest;
  }
  return totals.sum == 0 ? 0.0F : factor * fast_reciprocal(totals.sum);
}

// The running softmax of a thread's rows. A row's level follows its largest score only when a weight would
// pass 2^8, so most tiles need neither shuffles nor a rescaling of the sums.
template <class C>
class Softmax {
  using L = Levels<C>;

 public:
  __device__ explicit Softmax(const AttentionParams& p) : p_(p) { restart(); }

  __device__ void restart() {
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i) level_[i] = highest_[i] = -infinity();
    sum_ = {};
  }

  // Makes room for a tile's scores. Returns whether the levels rose, in which case it has called
  // rescale(factors) for the rows' weighted sums.
  template <class Rescale>
  __device__ bool follow(Scores<C>& scores, Rescale rescale) {
    scores.for_each([&](float& x, int i, int) { highest_[i] = fmaxf(highest_[i], x); });
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < C::kOwnRows; ++i)
      outgrown |= L::of_tile(p_, highest_[i]) > level_[i] + 8 * L::kDoubling;
    outgrown = __any_sync(kWholeWarp, outgrown);
    if (outgrown) {
      Floats<C::kOwnRows> decay;
#pragma unroll
      for (int i = 0; i < C::kOwnRows; ++i) {
        const float level = L::of_tile(p_, warp_reduce<Max, kQuad>(highest_[i]));
        decay[i] = L::exp(level_[i] - finite_or_zero(level));
        level_[i] = level;
        sum_[i] *= decay[i];
      }
      rescale(decay);
    }
    return outgrown;
  }

  // Then turns them into weights.
  __device__ void weigh(Scores<C>& scores) {
    scores.for_each([&](float& x, int i, int) {
      x = L::weight(p_, x, finite_or_zero(level_[i]));
      sum_[i] += x;
    });
  }

  // The whole warp must call.
  __device__ RowTotals totals(int i) const {
    return {L::to_score(level_[i]), warp_reduce<Sum, kQuad>(sum_[i]),
            warp_reduce<Max, kQuad>(highest_[i]) * (L::kNatural ? 1.0F : p_.scale)};
  }

 private:
  const AttentionParams& p_;
  Floats<C::kOwnRows> level_;
  Floats<C::kOwnRows> highest_;  // This and the sum are over the lane's own columns.
  Floats<C::kOwnRows> sum_;
};

// Turns the gradient of a tile's weights after dropout into that of its scores, and drops the weights.
// delta(i, j) is the RowStatistics::delta of an element's query.
template <class C, bool kTransposed, class Delta>
__device__ void differentiate(const AttentionParams& p, const Scorer<C, kTransposed>& scorer, int first,
                              int head, Scores<C>& weights, Scores<C>& gradient, Delta delta) {
  if constexpr (C::has(kDropout)) {
    scorer.for_dropout(first, head, [&](int i, int j, bool kept) {
      gradient(i, j) = weights(i, j) * fmaf(gradient(i, j), kept ? p.rate.keep_scale : 0.0F, -delta(i, j));
      if (!kept) weights(i, j) = 0;
    });
  } else {
    gradient.for_each([&](float& x, int i, int j) { x = weights(i, j) * (x - delta(i, j)); });
  }
}

}  // namespace ng::tiled

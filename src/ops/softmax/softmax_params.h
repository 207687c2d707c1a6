#pragma once

#include "core/divisor.h"
#include "core/math.h"

namespace ng {

struct SoftmaxParams {
  int64_t rows;
  int64_t cols;
  int64_t heads;
  int64_t queries;
  Divisor by_heads;  // These two serve if there are fewer than 2^31 rows.
  Divisor by_queries;
  float scale;
  bool causal;
  int64_t first_visible;  // With `causal`: how many keys query 0 sees, which may be negative.
  MatrixRef y;
  float* offset_shares;

  // Forward.
  MatrixRef x;
  const uint8_t* mask;
  int64_t mask_strides[4];
  const float* offsets;

  // Backward.
  MatrixRef grad_y;
  MatrixRef grad_x;
  float* offset_terms;  // [batch, queries, heads], whose sums are the gradient of the offsets.
};

// What its place among the batch, the heads and the queries means for a row.
class SoftmaxRow {
 public:
  NG_PORTABLE SoftmaxRow(const SoftmaxParams& p, int64_t row) : p_(p), row_(row) {
    if (!p.causal && p.mask == nullptr && p.offsets == nullptr && p.offset_terms == nullptr) return;
    const bool is_small = p.rows >> 31 == 0;
    const int64_t matrix = is_small ? p.by_queries.quotient(static_cast<int>(row)) : row / p.queries;
    batch_ = is_small ? p.by_heads.quotient(static_cast<int>(matrix)) : matrix / p.heads;
    query_ = row - matrix * p.queries;
    head_ = matrix - batch_ * p.heads;
    if (p.offsets != nullptr) offset_ = p.offsets[head_];
  }

  // How many of the first keys causality leaves.
  NG_PORTABLE int64_t visible() const {
    const int64_t count = p_.first_visible + query_;
    if (!p_.causal || count > p_.cols) return p_.cols;
    return count < 0 ? 0 : count;
  }

  NG_PORTABLE const uint8_t* mask() const {
    return p_.mask + batch_ * p_.mask_strides[0] + head_ * p_.mask_strides[1] + query_ * p_.mask_strides[2];
  }

  // Where the search for the largest score starts. It is finite, so that score - maximum is a number.
  NG_PORTABLE float least_max() const { return offset_ > -kFloatMax ? offset_ : -kFloatMax; }

  // The factor that turns exp(score - max) into a probability, given the sum of those.
  NG_PORTABLE float normalizer(float max, float sum, bool records_share) const {
    const float of_offset = fast_exp(offset_ - max);
    const float factor = sum + of_offset == 0.0F ? 0.0F : fast_reciprocal(sum + of_offset);
    if (records_share && p_.offset_shares != nullptr) p_.offset_shares[row_] = of_offset * factor;
    return factor;
  }

  // `along_y` is the row's sum of y * grad_y.
  NG_PORTABLE void record_offset_term(float along_y) const {
    if (p_.offset_terms != nullptr)
      p_.offset_terms[(batch_ * p_.queries + query_) * p_.heads + head_] = -p_.offset_shares[row_] * along_y;
  }

 private:
  const SoftmaxParams& p_;
  int64_t row_;
  int64_t batch_ = 0;
  int64_t head_ = 0;
  int64_t query_ = 0;
  float offset_ = -float_of(kInfinityBits);
};

}  // namespace ng

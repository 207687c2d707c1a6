// The arithmetic of attention on the CPU, on one tile of scores in FP32.
//
// A tile has a row for each key and a column for each query. Softmax then reduces down the columns, so its
// loops vectorise across queries and add in the same order at any vector width.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "ops/attention/attention_params.h"

namespace ng::ops::cpu_tiles {

inline constexpr int64_t kTile = 64;
inline constexpr int64_t kLanes = 8;

using PerQuery = std::array<float, kTile>;
struct alignas(64) Tile : std::array<PerQuery, kTile> {
  float* values() { return front().data(); }
};

// Positions of queries or keys.
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
  // The part of this range that lies in `other`.
  Range within(Range other) const {
    const int64_t first = std::clamp(begin, other.begin, other.end);
    return {first, std::clamp(end, first, other.end)};
  }
};

// Rows of one head.
class Rows {
 public:
  void resize(Range range, int64_t size) {
    first_ = range.begin;
    size_ = size;
    values_.resize(range.size() * size);
  }

  void clear(Range range, int64_t size) {
    resize(range, size);
    std::ranges::fill(values_, 0.0F);
  }

  float* row(int64_t position) { return values_.data() + (position - first_) * size_; }
  int64_t size() const { return size_; }

 private:
  std::vector<float> values_;
  int64_t first_ = 0;
  int64_t size_ = 0;
};

// What one sequence's queries see of its keys.
struct Sequence {
  const AttentionParams& p;
  int64_t index;
  Span queries = p.queries.span(index);
  Span keys = p.keys.span(index);
  int64_t diagonal = p.diagonal(index, queries, keys);

  Range all_queries() const { return {0, queries.length}; }
  Range all_keys() const { return {0, keys.length}; }
  // The window, read both ways.
  Range keys_seen_by(Range some) const {
    return Range{some.begin + diagonal - p.left, some.end + diagonal + p.right}.within(all_keys());
  }
  Range queries_that_see(int64_t key) const {
    return {key - diagonal - p.right, key - diagonal + p.left + 1};
  }
};

// Where a tile lies among the scores of one query head.
struct Block {
  const Sequence& sequence;
  int64_t head;
  Range queries;
  Range keys;

  // Loops run over this many columns, which is whole vectors.
  int64_t width() const { return round_up(queries.size(), kLanes); }
};

// The three products that a tile takes part in: tile = alpha * by_key * by_query^T,
// by_query += alpha * tile^T * by_key, and by_key += alpha * tile * by_query.
void dots(const Block& block, float alpha, Rows& by_key, Rows& by_query, Tile& tile);
void add_to_queries(const Block& block, float alpha, Tile& tile, Rows& by_key, Rows& by_query);
void add_to_keys(const Block& block, float alpha, Tile& tile, Rows& by_query, Rows& by_key);

// Adds the bias and ALiBi to scaled dot products, and then puts -inf wherever a query does not see a key.
void finish_scores(const Block& block, Tile& scores);

// scores = exp(scores - shift), and 0 for -inf whatever the shift.
void exponentiate(const Block& block, PerQuery shift, Tile& scores);

// What dropout multiplies each probability by.
void draw_factors(const Block& block, Tile& factors);
void multiply(const Block& block, const Tile& factors, Tile& tile);

// Each query's running maximum, and its sum of exp(score - maximum).
struct RunningSoftmax {
  PerQuery maximum;
  PerQuery sum{};

  RunningSoftmax();
};

// Turns a tile of scores into weights, and returns the factors that bring earlier weights to their scale.
PerQuery advance(const Block& block, RunningSoftmax& softmax, Tile& scores);

// Turns the gradient of the probabilities into that of the scores.
void softmax_backward(const Block& block, PerQuery delta, const Tile& probabilities, Tile& grad);

void scale_rows(Range queries, const PerQuery& factors, Rows& rows);
PerQuery row_dots(Range queries, Rows& a, Rows& b);

}  // namespace ng::ops::cpu_tiles

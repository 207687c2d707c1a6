// Attention on the CPU, one tile of scores at a time (Dao et al., FlashAttention, 2022).
//
// A tile has a row for each key and a column for each query. Softmax then reduces down the columns, so its
// loops vectorise across queries and add in the same order at any vector width.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/math.h"
#include "ops/attention/attention_backends.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int64_t kTile = 64;
constexpr int64_t kLanes = 8;
static_assert(kTile % kKeysPerDraw == 0);

using PerQuery = std::array<float, kTile>;
struct alignas(64) Tile : std::array<PerQuery, kTile> {
  float* values() { return front().data(); }
};

// Positions of queries or keys.
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  // The tile of this range that starts at `first`.
  Range tile(int64_t first) const { return {first, std::min(first + kTile, end)}; }
};

// Rows of one head in FP32.
class Rows {
 public:
  void clear(Range range, int64_t size) {
    resize(range, size);
    std::ranges::fill(values_, 0.0F);
  }

  void load(const HeadsRef& from, int64_t batch, int64_t head, Range range, int64_t size) {
    resize(range, size);
    for (int64_t i = range.begin; i < range.end; ++i) {
      cpu::load(from.first.data, from.first.dtype, from.offset(batch, head, i), size, row(i));
    }
  }

  void store(const HeadsRef& to, int64_t batch, int64_t head) {
    for (int64_t i = range_.begin; i < range_.end; ++i) {
      cpu::store(to.first.data, to.first.dtype, to.offset(batch, head, i), size_, row(i));
    }
  }

  float* row(int64_t position) { return values_.data() + (position - range_.begin) * size_; }
  int64_t size() const { return size_; }

 private:
  void resize(Range range, int64_t size) {
    range_ = range;
    size_ = size;
    values_.resize(range.size() * size);
  }

  std::vector<float> values_;
  Range range_{};
  int64_t size_ = 0;
};

// The three products that a tile takes part in.
struct Block {
  Range queries;
  Range keys;

  // tile = alpha * by_key * by_query^T.
  void dots(float alpha, Rows& by_key, Rows& by_query, Tile& tile) const {
    cpu::sgemm(keys.size(), queries.size(), by_key.size(), alpha, {by_key.row(keys.begin), by_key.size()},
               {by_query.row(queries.begin), by_query.size(), true}, 0.0F, tile.values(), kTile);
    // Loops run over whole rows, and leftovers could be subnormal, which is slow.
    for (int64_t j = 0; j < keys.size(); ++j)
      std::fill(tile[j].begin() + queries.size(), tile[j].end(), 0.0F);
  }

  // by_query += tile^T * by_key.
  void add_to_queries(Tile& tile, Rows& by_key, Rows& by_query) const {
    cpu::sgemm(queries.size(), by_key.size(), keys.size(), 1.0F, {tile.values(), kTile, true},
               {by_key.row(keys.begin), by_key.size()}, 1.0F, by_query.row(queries.begin), by_query.size());
  }

  // by_key += tile * by_query.
  void add_to_keys(Tile& tile, Rows& by_query, Rows& by_key) const {
    cpu::sgemm(keys.size(), by_query.size(), queries.size(), 1.0F, {tile.values(), kTile},
               {by_query.row(queries.begin), by_query.size()}, 1.0F, by_key.row(keys.begin), by_key.size());
  }

  // How many of the first queries do not see the key in row `j`.
  int64_t hidden(const AttentionParams& p, int64_t j) const {
    return std::clamp<int64_t>(p.first_query(keys.begin + j) - queries.begin, 0, kTile);
  }
};

void mask(const AttentionParams& p, const Block& block, Tile& scores) {
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    std::fill_n(scores[j].begin(), block.hidden(p, j), -float_of(kInfinityBits));
  }
}

// scores = exp(scores - shift).
NG_VECTORISED void exponentiate(const AttentionParams& p, const Block& block, PerQuery shift, Tile& scores) {
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    const int64_t skipped = block.hidden(p, j) / kLanes * kLanes;
    std::fill_n(scores[j].begin(), skipped, 0.0F);
    for (int64_t i = skipped; i < kTile; ++i) scores[j][i] = fast_exp(scores[j][i] - shift[i]);
  }
}

// What dropout multiplies each probability by. `first_row` is the row_of() the block's first query.
NG_VECTORISED void draw_factors(const AttentionParams& p, const Block& block, int64_t first_row,
                                Tile& factors) {
  const float keep_scale = p.rate.keep_scale;
  for (int64_t j = 0; j < block.keys.size(); j += kKeysPerDraw) {
    std::array<RandomBits, kTile> draws;
    for (int64_t i = 0; i < kTile; ++i) draws[i] = p.draws(first_row + i, block.keys.begin + j);
    for (int k = 0; k < kKeysPerDraw; ++k) {
      for (int64_t i = 0; i < kTile; ++i) factors[j + k][i] = p.keeps(draws[i].half(k)) ? keep_scale : 0.0F;
    }
  }
}

NG_VECTORISED void multiply(const Block& block, const Tile& factors, Tile& tile) {
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < kTile; ++i) tile[j][i] *= factors[j][i];
  }
}

NG_VECTORISED void scale_rows(Range queries, const PerQuery& factors, Rows& rows) {
  for (int64_t i = 0; i < queries.size(); ++i) {
    float* row = rows.row(queries.begin + i);
    const float factor = factors[i];
    for (int64_t d = 0; d < rows.size(); ++d) row[d] *= factor;
  }
}

// Each query's running maximum, and its sum of exp(score - maximum).
struct Softmax {
  PerQuery maximum;
  PerQuery sum{};

  Softmax() { maximum.fill(-kFloatMax); }
};

// Turns a tile of scores into weights, and returns the factors that bring earlier weights to their scale.
NG_VECTORISED PerQuery advance(const AttentionParams& p, const Block& block, Softmax& softmax, Tile& scores) {
  PerQuery maximum = softmax.maximum;
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < kTile; ++i) maximum[i] = scores[j][i] > maximum[i] ? scores[j][i] : maximum[i];
  }
  exponentiate(p, block, maximum, scores);
  PerQuery sum{};
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < kTile; ++i) sum[i] += scores[j][i];
  }
  PerQuery decay;
  for (int64_t i = 0; i < kTile; ++i) {
    decay[i] = fast_exp(softmax.maximum[i] - maximum[i]);
    softmax.sum[i] = softmax.sum[i] * decay[i] + sum[i];
  }
  softmax.maximum = maximum;
  return decay;
}

// Turns the gradient of the probabilities into that of the unscaled scores.
NG_VECTORISED void softmax_backward(const Block& block, float scale, PerQuery delta,
                                    const Tile& probabilities, Tile& grad) {
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < kTile; ++i) grad[j][i] = probabilities[j][i] * (grad[j][i] - delta[i]) * scale;
  }
}

NG_VECTORISED PerQuery row_dots(Range queries, Rows& a, Rows& b) {
  PerQuery dots{};
  for (int64_t i = 0; i < queries.size(); ++i) {
    const float* x = a.row(queries.begin + i);
    const float* y = b.row(queries.begin + i);
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int64_t d = 0; d < a.size(); ++d) dot += x[d] * y[d];
    dots[i] = dot;
  }
  return dots;
}

// A task's share of the scores of one key head, and its working memory.
class Sweep {
 public:
  Sweep(const AttentionParams& p, int64_t index, Range queries, Range keys)
      : p_(p), batch_(index / p.key_heads), key_head_(index % p.key_heads), queries_(queries), keys_(keys) {
    const Range seen{keys.begin, std::max(keys.begin, keys_end(queries))};
    key_.load(p.key, batch_, key_head_, seen, p.key_size);
    value_.load(p.value, batch_, key_head_, seen, p.value_size);
  }

  void forward() {
    for_query_tiles([&](int64_t head, Range queries) { forward_tile(head, queries); });
  }

  // Query gradients need a sweep over all keys, and key and value gradients one over all queries.
  void backward(bool for_queries, bool for_keys) {
    if (for_keys) {
      grad_key_.clear(keys_, p_.key_size);
      grad_value_.clear(keys_, p_.value_size);
    }
    for_query_tiles([&](int64_t head, Range queries) {
      if (for_queries || keys_end(queries) > keys_.begin) backward_tile(head, queries, for_queries, for_keys);
    });
    if (for_keys) {
      grad_key_.store(p_.grad_key, batch_, key_head_);
      grad_value_.store(p_.grad_value, batch_, key_head_);
    }
  }

 private:
  int64_t keys_end(Range queries) const { return std::min(keys_.end, p_.keys_end(queries.end - 1)); }

  template <class Visit>
  void for_query_tiles(Visit visit) {
    for (int64_t head = key_head_ * p_.group; head < (key_head_ + 1) * p_.group; ++head) {
      for (int64_t i = queries_.begin; i < queries_.end; i += kTile) visit(head, queries_.tile(i));
    }
  }

  // Visits the blocks that hold a visible score, with tile_ and factors_ filled in.
  template <class Visit>
  void for_blocks(int64_t head, Range queries, Visit visit) {
    query_.load(p_.query, batch_, head, queries, p_.key_size);
    const Range keys{keys_.begin, keys_end(queries)};
    for (int64_t j = keys.begin; j < keys.end; j += kTile) {
      const Block block{queries, keys.tile(j)};
      block.dots(p_.scale, key_, query_, tile_);
      mask(p_, block, tile_);
      if (has_dropout()) draw_factors(p_, block, p_.row_of(batch_, head, queries.begin), factors_);
      visit(block);
    }
  }

  bool has_dropout() const { return p_.random_state != nullptr; }

  void drop(const Block& block, Tile& tile) const {
    if (has_dropout()) multiply(block, factors_, tile);
  }

  void forward_tile(int64_t head, Range queries) {
    Softmax softmax;
    out_.clear(queries, p_.value_size);
    for_blocks(head, queries, [&](const Block& block) {
      const PerQuery decay = advance(p_, block, softmax, tile_);
      if (block.keys.begin > 0) scale_rows(queries, decay, out_);
      drop(block, tile_);
      block.add_to_queries(tile_, value_, out_);
    });
    PerQuery inverse;
    std::ranges::transform(softmax.sum, inverse.begin(), [](float sum) { return sum == 0 ? 0 : 1 / sum; });
    scale_rows(queries, inverse, out_);
    out_.store(p_.out, batch_, head);
    for (int64_t i = 0; p_.log_sum_exp != nullptr && i < queries.size(); ++i) {
      p_.log_sum_exp[p_.row_of(batch_, head, queries.begin + i)] =
          softmax.maximum[i] + std::log(softmax.sum[i]);
    }
  }

  void backward_tile(int64_t head, Range queries, bool for_queries, bool for_keys) {
    out_.load(p_.out, batch_, head, queries, p_.value_size);
    grad_out_.load(p_.grad_out, batch_, head, queries, p_.value_size);
    const PerQuery delta = row_dots(queries, out_, grad_out_);
    PerQuery log_sum_exp{};
    std::copy_n(p_.log_sum_exp + p_.row_of(batch_, head, queries.begin), queries.size(), log_sum_exp.begin());
    if (for_queries) grad_query_.clear(queries, p_.key_size);
    for_blocks(head, queries, [&](const Block& block) {
      exponentiate(p_, block, log_sum_exp, tile_);
      block.dots(1.0F, value_, grad_out_, grad_tile_);
      drop(block, grad_tile_);
      softmax_backward(block, p_.scale, delta, tile_, grad_tile_);
      if (for_queries) block.add_to_queries(grad_tile_, key_, grad_query_);
      if (!for_keys) return;
      block.add_to_keys(grad_tile_, query_, grad_key_);
      drop(block, tile_);
      block.add_to_keys(tile_, grad_out_, grad_value_);
    });
    if (for_queries) grad_query_.store(p_.grad_query, batch_, head);
  }

  Tile tile_;
  Tile grad_tile_;
  Tile factors_;
  const AttentionParams& p_;
  int64_t batch_;
  int64_t key_head_;
  Range queries_;
  Range keys_;
  Rows query_, key_, value_, out_;
  Rows grad_query_, grad_key_, grad_value_, grad_out_;
};

// Calls task(key head, positions) on spans of a few tiles: enough to repay a sweep's conversions to FP32.
template <class Task>
void for_spans(const AttentionParams& p, int64_t length, Task task) {
  constexpr int64_t kSpan = 4 * kTile;
  const int64_t spans = ceil_div(length, kSpan);
  cpu::parallel_for(p.batch * p.key_heads * spans, [&](int64_t index) {
    const int64_t begin = index % spans * kSpan;
    task(index / spans, Range{begin, std::min(begin + kSpan, length)});
  });
}

}  // namespace

void attention_cpu(const AttentionParams& p) {
  for_spans(p, p.queries,
            [&](int64_t head, Range queries) { Sweep(p, head, queries, {0, p.keys}).forward(); });
}

// One sweep for each key head does the least work. Where that would leave most threads idle, two rounds of
// smaller sweeps compute the scores twice. Tiles are added in the same order, so the bits are the same.
void attention_backward_cpu(const AttentionParams& p) {
  const Range all_queries{0, p.queries};
  const Range all_keys{0, p.keys};
  const int64_t heads = p.batch * p.key_heads;
  if (2 * heads > cpu::thread_count()) {
    return cpu::parallel_for(
        heads, [&](int64_t head) { Sweep(p, head, all_queries, all_keys).backward(true, true); });
  }
  for_spans(p, p.queries,
            [&](int64_t head, Range queries) { Sweep(p, head, queries, all_keys).backward(true, false); });
  for_spans(p, p.keys,
            [&](int64_t head, Range keys) { Sweep(p, head, all_queries, keys).backward(false, true); });
}

}  // namespace ng::ops

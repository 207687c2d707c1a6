#include "ops/attention/cpu_tiles.h"

#include <cmath>
#include <limits>

#include "core/dtype.h"
#include "core/math.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/threads.h"

namespace ng::ops::cpu_tiles {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// The columns whose queries have the key of row `j` in their window.
Range window_of(const Block& block, int64_t j) {
  const Range queries = block.sequence.queries_that_see(block.keys.begin + j);
  return queries.shifted(-block.queries.begin).within({0, block.width()});
}

// Calls visit(score, value) with the element of `from` that belongs to each score.
template <class T, class Visit>
void for_scores(const Block& block, const ScoresRef& from, Tile& scores, Visit visit) {
  const Sequence& sequence = block.sequence;
  const int64_t first_query = sequence.p.queries.scores_origin(sequence.queries) + block.queries.begin;
  const int64_t first_key = sequence.p.keys.scores_origin(sequence.keys) + block.keys.begin;
  for (int64_t i = 0; i < block.queries.size(); ++i) {
    const T* row = static_cast<const T*>(from.data) +
                   from.offset(sequence.index, block.head, first_query + i, first_key);
    for (int64_t j = 0; j < block.keys.size(); ++j) visit(scores[j][i], row[j * from.key_stride]);
  }
}

NG_VECTORISED void add_alibi(const Block& block, float slope, Tile& scores) {
  const int64_t width = block.width();
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    const auto distance =
        static_cast<int32_t>(block.queries.begin + block.sequence.diagonal - (block.keys.begin + j));
    for (int32_t i = 0; i < width; ++i) scores[j][i] -= slope * std::abs(static_cast<float>(distance + i));
  }
}

void hide(const Block& block, Tile& scores) {
  const Sequence& sequence = block.sequence;
  const AttentionParams& p = sequence.p;
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    const bool is_hole = p.keys.is_hole(sequence.index, sequence.keys.first + block.keys.begin + j);
    const Range seeing = is_hole ? Range{0, 0} : window_of(block, j);
    std::fill_n(scores[j].begin(), seeing.begin, kHidden);
    std::fill(scores[j].begin() + seeing.end, scores[j].begin() + block.width(), kHidden);
  }
  for (int64_t i = 0; i < block.queries.size(); ++i) {
    if (!p.queries.is_hole(sequence.index, sequence.queries.first + block.queries.begin + i)) continue;
    for (int64_t j = 0; j < block.keys.size(); ++j) scores[j][i] = kHidden;
  }
  if (p.hidden.data == nullptr) return;
  for_scores<uint8_t>(block, p.hidden, scores,
                      [](float& score, uint8_t hidden) { score = hidden != 0 ? kHidden : score; });
}

}  // namespace

void dots(const Block& block, float alpha, Rows& by_key, Rows& by_query, Tile& tile) {
  const Range queries = block.queries;
  cpu::sgemm(block.keys.size(), queries.size(), by_key.size(), alpha,
             {by_key.row(block.keys.begin), by_key.size()},
             {by_query.row(queries.begin), by_query.size(), true}, 0.0F, tile.values(), kTile);
  // Leftovers in the last vector could be subnormal, which is slow.
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    std::fill(tile[j].begin() + queries.size(), tile[j].begin() + block.width(), 0.0F);
  }
}

void add_to_queries(const Block& block, float alpha, Tile& tile, Rows& by_key, Rows& by_query) {
  cpu::sgemm(block.queries.size(), by_key.size(), block.keys.size(), alpha, {tile.values(), kTile, true},
             {by_key.row(block.keys.begin), by_key.size()}, 1.0F, by_query.row(block.queries.begin),
             by_query.size());
}

void add_to_keys(const Block& block, float alpha, Tile& tile, Rows& by_query, Rows& by_key) {
  cpu::sgemm(block.keys.size(), by_query.size(), block.queries.size(), alpha, {tile.values(), kTile},
             {by_query.row(block.queries.begin), by_query.size()}, 1.0F, by_key.row(block.keys.begin),
             by_key.size());
}

void finish_scores(const Block& block, Tile& scores) {
  const AttentionParams& p = block.sequence.p;
  if (p.bias.data != nullptr) {
    dispatch_float(p.bias.dtype, [&]<class T>(T) {
      for_scores<T>(block, p.bias, scores,
                    [scale = p.bias_scale](float& score, T bias) { score += scale * to_float(bias); });
    });
  }
  if (p.slopes != nullptr)
    add_alibi(block, p.slopes[block.sequence.index * p.slopes_stride + block.head], scores);
  hide(block, scores);
}

NG_VECTORISED void exponentiate(const Block& block, PerQuery shift, Tile& scores) {
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    const Range seeing = window_of(block, j);
    const int64_t begin = seeing.begin / kLanes * kLanes;
    const int64_t end = round_up(seeing.end, kLanes);
    PerQuery& row = scores[j];
    std::fill_n(row.begin(), begin, 0.0F);
    for (int64_t i = begin; i < end; ++i) row[i] = fast_exp(row[i] == kHidden ? kHidden : row[i] - shift[i]);
    std::fill(row.begin() + end, row.begin() + block.width(), 0.0F);
  }
}

NG_VECTORISED void draw_factors(const Block& block, Tile& factors) {
  const Sequence& sequence = block.sequence;
  const AttentionParams& p = sequence.p;
  const int64_t first_row =
      p.row_of(sequence.index, block.head, sequence.queries.first + block.queries.begin);
  const int64_t width = block.width();
  const float keep_scale = p.rate.keep_scale;
  for (int64_t key = block.keys.begin / kKeysPerDraw * kKeysPerDraw; key < block.keys.end;
       key += kKeysPerDraw) {
    std::array<RandomBits, kTile> draws;
    for (int64_t i = 0; i < width; ++i) draws[i] = p.draws(first_row + i, key);
    for (int k = 0; k < kKeysPerDraw; ++k) {
      if (key + k < block.keys.begin || key + k >= block.keys.end) continue;
      PerQuery& row = factors[key + k - block.keys.begin];
      for (int64_t i = 0; i < width; ++i) row[i] = p.keeps(draws[i].half(k)) ? keep_scale : 0.0F;
    }
  }
}

NG_VECTORISED void multiply(const Block& block, const Tile& factors, Tile& tile) {
  const int64_t width = block.width();
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < width; ++i) tile[j][i] *= factors[j][i];
  }
}

RunningSoftmax::RunningSoftmax() { maximum.fill(-kFloatMax); }

NG_VECTORISED PerQuery advance(const Block& block, RunningSoftmax& softmax, Tile& scores) {
  const int64_t width = block.width();
  PerQuery maximum = softmax.maximum;
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < width; ++i) maximum[i] = scores[j][i] > maximum[i] ? scores[j][i] : maximum[i];
  }
  exponentiate(block, maximum, scores);
  PerQuery sum{};
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < width; ++i) sum[i] += scores[j][i];
  }
  PerQuery decay{};
  for (int64_t i = 0; i < width; ++i) {
    decay[i] = fast_exp(softmax.maximum[i] - maximum[i]);
    softmax.sum[i] = softmax.sum[i] * decay[i] + sum[i];
  }
  softmax.maximum = maximum;
  return decay;
}

NG_VECTORISED void softmax_backward(const Block& block, PerQuery delta, const Tile& probabilities,
                                    Tile& grad) {
  const int64_t width = block.width();
  for (int64_t j = 0; j < block.keys.size(); ++j) {
    for (int64_t i = 0; i < width; ++i) grad[j][i] = probabilities[j][i] * (grad[j][i] - delta[i]);
  }
}

NG_VECTORISED void scale_rows(Range queries, const PerQuery& factors, Rows& rows) {
  for (int64_t i = 0; i < queries.size(); ++i) {
    float* row = rows.row(queries.begin + i);
    const float factor = factors[i];
    for (int64_t d = 0; d < rows.size(); ++d) row[d] *= factor;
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

}  // namespace ng::ops::cpu_tiles

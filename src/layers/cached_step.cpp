#include "layers/cached_step.h"

#include <algorithm>

#include "core/checks.h"

namespace ng::layers {
namespace {

enum Row : uint8_t { kCumulativeNew, kCumulativeTotal, kNew, kTotal };

Tensor row_of(const CachedStep& step, Row row, int64_t sequences) {
  ensure(sequences <= step.most_sequences, "a step's batch fits its cache");
  return step.lengths.select(0, row).slice(0, 0, sequences + (row <= kCumulativeTotal ? 1 : 0));
}

void check_fit(std::string_view op, const ops::KvCache& cache, const ops::Attention& problem) {
  const Tensor& key = problem.key;
  Check(op, "the key cache", cache.keys).rank(4);
  Check(op, "the value cache", cache.values).rank(4);
  Check(op, "page_table", cache.page_table).rank(2);
  require(cache.keys.dtype == key.dtype,
          "{}: inference_params has dtype {}, but the keys are computed in {}. Make it with that dtype.", op,
          cache.keys.dtype, key.dtype);
  require(cache.keys.size(2) == key.size(2) && cache.keys.cols() == key.cols() &&
              cache.values.cols() == problem.value.cols(),
          "{}: inference_params has num_heads_kv {}, head_dim_k {} and head_dim_v {}. Make it with {}, {} "
          "and {}.",
          op, cache.keys.size(2), cache.keys.cols(), cache.values.cols(), key.size(2), key.cols(),
          problem.value.cols());
  require(key.size(0) == problem.query.size(0) && key.size(1) == problem.query.size(1),
          "{}: there are {} queries and {} keys. With inference_params, pass both of each new token.", op,
          problem.query.size(0) * problem.query.size(1), key.size(0) * key.size(1));
}

// A mask or a bias need only cover the keys that there are, and not the cache's capacity.
void cut_to_scores(ops::Attention& problem) {
  const auto keys_of = [](const Tensor& scores) { return scores && scores.rank() > 0 ? scores.cols() : 1; };
  int64_t keys = problem.key.size(1);
  for (const Tensor* scores : {&problem.hidden, &problem.bias}) {
    if (keys_of(*scores) > 1) keys = std::min(keys, scores->cols());
  }
  for (Tensor* scores : {&problem.hidden, &problem.bias}) {
    if (keys_of(*scores) > 1) *scores = scores->slice(-1, 0, keys);
  }
  problem.key = problem.key.slice(1, 0, keys);
  problem.value = problem.value.slice(1, 0, keys);
}

}  // namespace

void CachedStep::redirect(Pass& pass, bool packed, ops::Attention& problem) const {
  check_fit(pass.op, cache, problem);
  const int64_t sequences = packed ? most_sequences : problem.query.size(0);
  const Tensor cumulative = row_of(*this, kCumulativeNew, sequences);
  const Tensor starts = packed ? cumulative : Tensor{};
  if (appends) {
    const Tensor totals = row_of(*this, kCumulativeTotal, sequences);
    ops::append_to_cache(pass.program, pass.op, {problem.key, problem.value, cumulative, totals, starts},
                         cache);
  }

  const auto own_rows = [&](const char* name, const Tensor& tensor) {
    require(tensor.size(0) >= sequences, "{}: {} has shape {}. Give it a row for each of {} sequences.",
            pass.op, name, tensor.shape, sequences);
    return tensor.slice(0, 0, sequences);
  };
  if (cache.page_table) {
    problem.key = cache.keys;
    problem.value = cache.values;
    problem.page_table = own_rows("page_table", cache.page_table);
  } else {
    problem.key = own_rows("the key cache", cache.keys);
    problem.value = own_rows("the value cache", cache.values);
    cut_to_scores(problem);
  }
  problem.query_extents = {.lengths = row_of(*this, kNew, sequences), .starts = starts, .longest = longest};
  problem.key_extents = {.lengths = row_of(*this, kTotal, sequences)};
  problem.window.bottom_right = true;
}

void CachedStep::refuse_gradients(const Pass& pass) const {
  if (!*this) return;
  fail(Fault::kUnsupported,
       "{}: inference_params was given, and attention to a cache has no gradient. Train without it.",
       pass.op);
}

}  // namespace ng::layers

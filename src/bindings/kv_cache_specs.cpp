#include "bindings/kv_cache_specs.h"

#include <algorithm>

#include "core/checks.h"

namespace ng::bindings {
namespace {

ops::KvCache read_cache(const Spec& spec) {
  return {spec.tensor("keys"), spec.tensor("values"), spec.tensor("page_table")};
}

// The running sums may go on past the batch.
void plan_append(layers::Pass& pass, const Spec& spec) {
  const std::string layout = spec.text("layout");
  const bool packed = layout == "thd";
  const auto batch_first = [&](const char* key) {
    const Tensor heads = spec.tensor(key);
    Check(pass.op, key, heads).rank(packed ? 3 : 4);
    if (packed) return heads.view({1, heads.size(0), heads.size(1), heads.size(2)});
    return layout == "sbhd" ? heads.transposed(0, 1) : heads;
  };
  const Tensor keys = batch_first("keys");
  const auto of_batch = [&](const char* key) {
    const Tensor sums = spec.tensor(key);
    Check(pass.op, key, sums).rank(1);
    return packed ? sums : sums.slice(0, 0, std::min(sums.numel(), keys.size(0) + 1));
  };
  const Tensor cumulative = of_batch("cumulative_new");
  ops::append_to_cache(
      pass.program, pass.op,
      {keys, batch_first("values"), cumulative, of_batch("cumulative_total"), packed ? cumulative : Tensor{}},
      read_cache(spec["cache"]));
}

void plan_move(layers::Pass& pass, const Spec& spec) {
  ops::move_cache_rows(pass.program, pass.op, spec.tensor("moves"), read_cache(spec["cache"]));
}

const PassKind kAppend("CacheAppendPass", plan_append);
const PassKind kMove("CacheMovePass", plan_move);

}  // namespace

layers::CachedStep read_cached_step(const Spec& spec) {
  return {read_cache(spec["cache"]), spec.tensor("lengths"), spec.integer("most_sequences"),
          spec.integer("longest"), spec.flag("appends")};
}

}  // namespace ng::bindings

#include "ops/kv_cache/kv_cache.h"

#include "plans.h"

namespace ng {
namespace {

void plan_kv_cache(Program& program) {
  const Tensor counts = program.temporary(DType::kInt32, {3});
  const auto cache_of = [&](int64_t size) {
    const Tensor heads = program.temporary(DType::kBFloat16, {2, 4, 2, size});
    return ops::KvCache{heads, heads};
  };
  for (const ops::KvCache& cache : {cache_of(64), cache_of(3)})
    ops::append_to_cache(program, "append", {cache.keys, cache.values, counts, counts}, cache);
  ops::move_cache_rows(program, "move", program.temporary(DType::kInt32, {4, 3}), cache_of(64));
}

const KernelPlans kKvCache("kv_cache", plan_kv_cache);

}  // namespace
}  // namespace ng

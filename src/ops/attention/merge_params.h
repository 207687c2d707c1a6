#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "core/math.h"
#include "ops/attention/attention_params.h"

namespace ng {

inline constexpr int kJoinThreads = 256;

struct MergeParams {
  int64_t count;  // Of the elements in each log_sum_exp, which is contiguous [batch, heads, queries].
  int64_t heads;
  int64_t queries;
  int64_t size;  // Of a head.
  int lanes;     // On the GPU, those that share a head: a power of two, up to a warp.
  HeadsRef part;
  const float* part_log_sum_exp;
  const uint8_t* skipped;  // Null, or contiguous [batch, queries].
  HeadsRef out;
  float* log_sum_exp;
};

// What becomes of one head of one query. `index` counts them as [batch, queries, heads].
struct MergedHead {
  bool changes = false;
  int64_t statistic = 0;  // Its index in log_sum_exp.
  int64_t part = 0;       // The offsets of its values.
  int64_t out = 0;
  float part_weight = 0;
  float weight = 0;
  float log_sum_exp = 0;

  NG_PORTABLE MergedHead(const MergeParams& p, int64_t index) {
    const int64_t token = index / p.heads;
    if (index >= p.count || (p.skipped != nullptr && p.skipped[token] != 0)) return;
    const int64_t batch = token / p.queries;
    const int64_t row = token % p.queries;
    const int64_t head = index % p.heads;
    statistic = (batch * p.heads + head) * p.queries + row;
    const float added = p.part_log_sum_exp[statistic];
    if (added < -kFloatMax) return;
    changes = true;
    part = p.part.offset(batch, head, row);
    out = p.out.offset(batch, head, row);

    const float before = p.log_sum_exp[statistic];
    const bool leads = added > before;
    const float ratio = fast_exp(leads ? before - added : added - before);
    const float share = 1 / (1 + ratio);
    part_weight = leads ? share : ratio * share;
    weight = leads ? ratio * share : share;
    log_sum_exp = (leads ? added : before) + log1pf(ratio);
  }

  NG_PORTABLE float merged(float total, float of_part) const {
    return weight * total + part_weight * of_part;
  }
};

}  // namespace ng

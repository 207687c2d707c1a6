// QK clip: shrinks the query and key projections of each head whose largest attention score has passed a
// threshold, by as much as brings that score back to it.
#pragma once

#include <span>
#include <string>

#include "runtime/program.h"

namespace ng::ops {

// The rows of a weight or a bias that make one layer's queries, or its keys. Those of key head g, or of the
// query heads that share it, begin at row first_row + g * group_rows.
struct HeadRows {
  std::string name;  // For messages.
  Tensor tensor;     // [rows, cols] or [rows].
  Tensor max_logit;  // Contiguous FP32 [query heads].
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t first_row = 0;
  int64_t group_rows = 0;
  bool keys = false;
};

// With r = threshold / max_logit below 1, a head's queries are multiplied by r^alpha and its keys by
// r^(1 - alpha). Where heads share a key, their queries take all of r, so that no head changes another. A
// score that is not finite changes nothing.
void qk_clip(Program& program, std::string_view op, float threshold, float alpha,
             std::span<const HeadRows> parts);

// running = max(running, latest), for contiguous FP32 vectors.
void raise_max_logit(Program& program, std::string_view op, const Tensor& latest, const Tensor& running);

}  // namespace ng::ops

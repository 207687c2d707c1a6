#pragma once

#include "core/divisor.h"
#include "core/math.h"

namespace ng {

struct RopeParams {
  MatrixRef x;
  MatrixRef angles[2];  // For queries and for keys.
  Divisor rows_per_position;
  Divisor length;
  int head_size;
  int rotated;  // Channels of each head.
  int query_heads;
  int kv_heads;
  bool interleaved;
  bool grouped;
  bool backward;
};

NG_PORTABLE int64_t position_of(const RopeParams& p, int64_t row) {
  return p.length.remainder(p.rows_per_position.quotient(static_cast<uint32_t>(row)));
}

// Where one head of the result comes from.
struct HeadSource {
  int head;
  int kind;  // 0 for a query, 1 for a key, 2 for a value.
};

NG_PORTABLE HeadSource source_of(const RopeParams& p, int head) {
  const int per_group = p.grouped ? p.query_heads / p.kv_heads : 0;
  if (p.grouped && p.backward) {
    const int group = head / (per_group + 2);
    const int member = head % (per_group + 2);
    if (member < per_group) return {group * per_group + member, 0};
    return {p.query_heads + (member - per_group) * p.kv_heads + group, 1 + member - per_group};
  }
  const int kind = head < p.query_heads ? 0 : 1 + (head - p.query_heads) / p.kv_heads;
  if (!p.grouped) return {head, kind};
  if (kind == 0) return {head / per_group * (per_group + 2) + head % per_group, 0};
  return {(head - p.query_heads) % p.kv_heads * (per_group + 2) + per_group + kind - 1, kind};
}

// The other channel of a pair. The lower of the two takes its partner with a minus sign.
NG_PORTABLE int partner_of(const RopeParams& p, int channel) {
  if (p.interleaved) return channel ^ 1;
  return channel < p.rotated / 2 ? channel + p.rotated / 2 : channel - p.rotated / 2;
}

}  // namespace ng

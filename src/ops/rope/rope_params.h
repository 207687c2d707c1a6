#pragma once

#include "core/divisor.h"
#include "core/math.h"
#include "ops/rope/positions_params.h"

namespace ng {

// Where x holds the heads of one kind: queries, keys or values.
struct HeadPlaces {
  int first;
  int step;
  Divisor group;  // After this many heads come two of other kinds. Zero if none do.

  NG_PORTABLE int operator[](int index) const { return first + index * step + 2 * group.quotient(index); }
};

struct RopeParams {
  MatrixRef x;
  MatrixRef angles[2];  // For queries and for keys.
  TokenPositions positions;
  Divisor head_size;
  int rotated;  // Channels of each head.
  int query_heads;
  Divisor kv_heads;
  Divisor group_queries;  // Query heads for each key head,
  Divisor group_heads;    // and those with the key and the value.
  HeadPlaces places[3];
  bool interleaved;
  bool grouped;
  bool backward;
};

// Where a head lies in the other order.
struct HeadSource {
  int head;
  int kind;  // 0 for a query, 1 for a key, 2 for a value.
};

NG_PORTABLE int kind_of_sorted(const RopeParams& p, int head) {
  return head < p.query_heads ? 0 : 1 + p.kv_heads.quotient(head - p.query_heads);
}

// Where one head of the forward pass's x goes.
NG_PORTABLE HeadSource sorted_place(const RopeParams& p, int head) {
  if (!p.grouped) return {head, kind_of_sorted(p, head)};
  const int queries = p.group_queries.value;
  const int group = p.group_heads.quotient(head);
  const int member = p.group_heads.remainder(head);
  if (member < queries) return {group * queries + member, 0};
  return {p.query_heads + (member - queries) * p.kv_heads.value + group, 1 + member - queries};
}

// Where one head of the result comes from.
NG_PORTABLE HeadSource source_of(const RopeParams& p, int head) {
  if (!p.grouped || p.backward) return sorted_place(p, head);
  const int kind = kind_of_sorted(p, head);
  return {p.places[kind][kind == 0 ? head : p.kv_heads.remainder(head - p.query_heads)], kind};
}

// The other channel of a pair. The lower of the two takes its partner with a minus sign.
NG_PORTABLE int partner_of(bool interleaved, int rotated, int channel) {
  if (interleaved) return channel ^ 1;
  return channel < rotated / 2 ? channel + rotated / 2 : channel - rotated / 2;
}

NG_PORTABLE int partner_of(const RopeParams& p, int channel) {
  return partner_of(p.interleaved, p.rotated, channel);
}

}  // namespace ng

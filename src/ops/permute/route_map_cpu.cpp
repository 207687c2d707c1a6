#include <algorithm>
#include <numeric>
#include <vector>

#include "ops/grouped/groups.h"
#include "ops/permute/route_map_backends.h"

namespace ng::ops {
namespace {

template <class Flag>
void list_routes(const MaskMapParams& p) {
  const auto is_routed = [&](int64_t token, int expert) {
    return static_cast<const Flag*>(p.mask)[token * p.token_stride + expert * p.expert_stride] != 0;
  };
  std::fill_n(p.tally.totals, p.experts, 0);
  for (int64_t token = 0; token < p.tokens; ++token) {
    for (int expert = 0; expert < p.experts; ++expert) p.tally.totals[expert] += is_routed(token, expert);
  }
  if (p.map == nullptr) return;
  std::vector<int> next_row(p.experts);
  std::exclusive_scan(p.tally.totals, p.tally.totals + p.experts, next_row.begin(), 0);
  const int64_t count_at = int64_t{2} * p.experts;
  for (int64_t token = 0; token < p.tokens; ++token) {
    int* list = p.map + token * (count_at + 1);
    std::fill_n(list, count_at, -1);
    int count = 0;
    for (int expert = 0; expert < p.experts; ++expert) {
      if (!is_routed(token, expert) || next_row[expert] >= p.capacity) continue;
      list[count] = next_row[expert]++;
      list[p.experts + count++] = expert;
    }
    list[count_at] = count;
  }
}

std::vector<int64_t> read_integers(const MatrixRef& column, int64_t count) {
  std::vector<int64_t> values(column.data == nullptr ? 0 : count);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_any<int64_t>(column, i);
  return values;
}

void check_order(std::string_view op, const std::vector<int64_t>& order) {
  std::vector<bool> seen(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    const bool exists = order[i] >= 0 && order[i] < std::ssize(order);
    require(exists && !seen[order[i]], "{}: sorted_index[{}] is {}{}. Pass each number from 0 to {} once.",
            op, i, order[i], exists ? " again" : "", order.size() - 1);
    seen[order[i]] = true;
  }
}

}  // namespace

void map_from_mask_cpu(const MaskMapParams& p, DType dtype) {
  if (dtype == DType::kUInt8) return list_routes<uint8_t>(p);
  (dtype == DType::kInt32 ? list_routes<int32_t> : list_routes<int64_t>)(p);
}

void map_from_ids_cpu(std::string_view op, const IdMapParams& p) {
  const std::vector<int64_t> ids = read_integers(p.ids, int64_t{p.tokens} * p.slots);
  for (int place = 0; place < std::ssize(ids); ++place) {
    require(ids[place] >= 0 && ids[place] < p.experts,
            "{}: routing_map[{}, {}] is {}. Pass an expert id from 0 to {}.", op, place / p.slots,
            place % p.slots, ids[place], p.experts - 1);
  }
  std::vector<int> next_row(std::ranges::max(ids) + 1);
  for (const int64_t id : ids) ++next_row[id];
  std::exclusive_scan(next_row.begin(), next_row.end(), next_row.begin(), 0);
  for (int place = 0; place < std::ssize(ids); ++place) p.record(place, next_row[ids[place]]++);
}

void map_from_chunks_cpu(std::string_view op, const ChunkMapParams& p) {
  const std::vector<int64_t> sizes = read_integers(p.sizes, p.chunks);
  const std::vector<int64_t> order = read_integers(p.order, p.chunks);
  if (!sizes.empty()) check_counts(op, "split_sizes", sizes, p.rows);
  check_order(op, order);
  if (p.map == nullptr) return;
  std::vector<int64_t> starts(p.chunks);
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), int64_t{0});
  int row = 0;
  for (const int64_t chunk : order) {
    for (int64_t i = 0; i < sizes[chunk]; ++i) p.map[starts[chunk] + i] = row++;
  }
}

}  // namespace ng::ops

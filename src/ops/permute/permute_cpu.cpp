#include <algorithm>
#include <vector>

#include "ops/permute/permute_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/sums.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

template <class Visit>
void for_each_route(const RouteMap& map, int64_t token, Visit visit) {
  for (int slot = 0; slot < map.slots(token); ++slot) {
    if (const Route route = map.at(token, slot); map.holds(route)) visit(route);
  }
}

std::byte* row_of(const MatrixRef& matrix, int64_t row) {
  return static_cast<std::byte*>(matrix.data) + row * matrix.stride * size_of(matrix.dtype);
}

float weight_of(const PermuteParams& p, int64_t token, Route route) {
  return p.probs.data == nullptr ? 1.0F : load_any<float>(p.probs, token, route.column);
}

}  // namespace

void check_map_cpu(std::string_view op, const RouteMap& map) {
  constexpr const char* kRemedy = "Pass the map that came with these rows.";
  for (int64_t token = 0; token < map.tokens; ++token) {
    const int slots = map.slots(token);
    require(slots >= 0 && slots <= map.columns,
            "{}: row_id_map gives token {} a count of {}, but there are {} experts. {}", op, token, slots,
            map.columns, kRemedy);
    for (int slot = 0; slot < slots; ++slot) {
      const Route route = map.at(token, slot);
      require(route.row >= -1 && route.row < map.rows,
              "{}: row_id_map sends token {} to row {}, but there are {} rows. {}", op, token, route.row,
              map.rows, kRemedy);
      require(route.row == -1 || map.holds(route),
              "{}: row_id_map sends token {} to expert {}, but there are {} experts. {}", op, token,
              route.column, map.columns, kRemedy);
    }
  }
}

void scatter_rows_cpu(const PermuteParams& p) {
  const int64_t bytes = p.width * size_of(p.tokens.dtype);
  cpu::parallel_rows(p.map.tokens, p.width, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for_each_route(p.map, token, [&](Route route) {
        std::copy_n(row_of(p.tokens, token), bytes, row_of(p.rows, route.row));
        if (p.probs.data != nullptr)
          store_any(p.row_probs, route.row, 0, load_any<double>(p.probs, token, route.column));
        p.reached[route.row] = 1;
      });
    }
  });
}

void scatter_weighted_rows_cpu(const PermuteParams& p) {
  cpu::parallel_rows(p.map.tokens, p.width, [&](int64_t begin, int64_t end) {
    std::vector<float> values(p.width);
    std::vector<float> row(p.width);
    for (int64_t token = begin; token < end; ++token) {
      cpu::load(p.tokens, token, 0, p.width, values.data());
      for_each_route(p.map, token, [&](Route route) {
        if (p.row_probs.data != nullptr) {
          cpu::load(p.inputs, route.row, 0, p.width, row.data());
          store_any(p.row_probs, route.row, 0,
                    cpu::sum_of(p.width, [&](int64_t i) { return values[i] * row[i]; }));
        }
        if (p.reached == nullptr) return;
        const float weight = weight_of(p, token, route);
        for (int64_t i = 0; i < p.width; ++i) row[i] = weight * values[i];
        cpu::store(p.rows, route.row, 0, p.width, row.data());
        p.reached[route.row] = 1;
      });
    }
  });
}

void clear_unreached_rows_cpu(const PermuteParams& p) {
  for (int64_t row = 0; row < p.map.rows; ++row) {
    if (p.reached[row] != 0) continue;
    std::fill_n(row_of(p.rows, row), p.width * size_of(p.rows.dtype), std::byte{0});
    if (p.row_probs.data != nullptr) store_any(p.row_probs, row, 0, 0.0F);
  }
}

void combine_rows_cpu(const PermuteParams& p) {
  cpu::parallel_rows(p.map.tokens, p.width, [&](int64_t begin, int64_t end) {
    std::vector<float> sums(p.width);
    std::vector<float> row(p.width);
    for (int64_t token = begin; token < end; ++token) {
      std::ranges::fill(sums, 0.0F);
      for_each_route(p.map, token, [&](Route route) {
        const float weight = weight_of(p, token, route);
        cpu::load(p.rows, route.row, 0, p.width, row.data());
        for (int64_t i = 0; i < p.width; ++i) sums[i] += weight * row[i];
      });
      cpu::store(p.tokens, token, 0, p.width, sums.data());
    }
  });
}

void gather_probs_cpu(const PermuteParams& p) {
  cpu::parallel_rows(p.map.tokens, p.map.columns, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      std::fill_n(row_of(p.probs, token), p.map.columns * size_of(p.probs.dtype), std::byte{0});
      for_each_route(p.map, token, [&](Route route) {
        store_any(p.probs, token, route.column, load_any<double>(p.row_probs, route.row));
      });
    }
  });
}

}  // namespace ng::ops

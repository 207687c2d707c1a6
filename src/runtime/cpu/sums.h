// Sums for the CPU back end.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace ng::cpu {

// term(0) + ... + term(count - 1). Lanes and FP64 block totals keep it vectorised, in one order on every
// machine, and accurate at any length.
template <class Term>
double sum_of(int64_t count, Term term) {
  constexpr int64_t kLanes = 16;
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= count) {
    std::array<float, kLanes> lanes{};
    for (const int64_t end = std::min(count, i + kBlock); i + kLanes <= end; i += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
    }
    for (const float lane : lanes) total += lane;
  }
  for (; i < count; ++i) total += term(i);
  return total;
}

}  // namespace ng::cpu

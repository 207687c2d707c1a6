// The matrices that a GPU fills when it refuses a convolution's packing, judged by their addresses.
#include "ops/conv/signal.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>

namespace ng::ops {
namespace {

// Of [3, 4, 5], with its axes in memory in this order, innermost first, and `gap` elements after each.
Tensor signal_in(const std::array<int, 3>& order, int64_t gap) {
  Tensor signal{.buffer = 0, .dtype = DType::kUInt8, .shape = {3, 4, 5}, .strides = {0, 0, 0}};
  int64_t step = 1;
  for (const int axis : order) {
    signal.strides[axis] = step;
    step = step * signal.size(axis) + gap;
  }
  return signal;
}

TEST(Signal, MatricesHoldEachElementOnceAndNothingElse) {
  std::array order{0, 1, 2};
  do {
    for (const int64_t gap : {0, 1}) {
      const Tensor signal = signal_in(order, gap);
      std::multiset<int64_t> wanted;
      for (int64_t i = 0; i < signal.numel(); ++i)
        wanted.insert(i / 20 * signal.stride(0) + i / 5 % 4 * signal.stride(1) + i % 5 * signal.stride(2));
      std::multiset<int64_t> found;
      for (const Tensor& matrix : matrices_of(signal)) {
        ASSERT_EQ(matrix.rank(), 2);
        for (int64_t i = 0; i < matrix.numel(); ++i)
          found.insert(matrix.offset + i / matrix.cols() * matrix.stride(0) +
                       i % matrix.cols() * matrix.stride(1));
      }
      EXPECT_EQ(found, wanted) << signal.strides;
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST(Signal, UsualLayoutsAreOneMatrix) {
  for (const auto& order : {std::array{2, 1, 0}, {1, 2, 0}, {2, 0, 1}, {1, 0, 2}})
    EXPECT_EQ(matrices_of(signal_in(order, 0)).size(), 1);
}

TEST(Signal, AnEmptyOneHasNoMatrices) {
  EXPECT_TRUE(matrices_of(signal_in({1, 2, 0}, 1).slice(2, 0, 0)).empty());
}

}  // namespace
}  // namespace ng::ops

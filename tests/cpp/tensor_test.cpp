// Views are judged against the list of addresses that they cover, found by brute force.
#include "core/tensor.h"

#include <random>
#include <set>

#include "support.h"

namespace ng {
namespace {

Tensor strided(const Dims& shape, const Dims& strides, DType dtype = DType::kFloat32) {
  return {.buffer = 0, .dtype = dtype, .shape = shape, .strides = strides};
}

Tensor packed(const Dims& shape, DType dtype = DType::kFloat32) {
  return strided(shape, contiguous_strides(shape), dtype);
}

// The byte offset of each element, in row-major order.
Dims addresses(const Tensor& tensor) {
  Dims found{tensor.offset};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    Dims longer;
    for (const int64_t start : found) {
      for (int64_t i = 0; i < tensor.size(axis); ++i) {
        longer.push_back(start + i * tensor.stride(axis) * size_of(tensor.dtype));
      }
    }
    found = longer;
  }
  return found;
}

// Sliced, permuted, reversed and broadcast views of up to four axes.
std::vector<Tensor> assorted_views() {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int>(random() % limit); };
  std::vector<Tensor> views;
  while (views.size() < 2000) {
    Dims shape(1 + below(4));
    for (int64_t& size : shape) size = 1 + below(4);
    Tensor view = packed(shape, below(2) == 0 ? DType::kFloat32 : DType::kBFloat16);
    for (int edits = below(3); edits > 0; --edits) {
      const int axis = below(view.rank());
      const int begin = below(view.size(axis));
      const int edit = below(3);
      if (edit == 0) view = view.slice(axis, begin, view.size(axis) - begin);
      if (edit == 1) view = view.transposed(axis, below(view.rank()));
      if (edit == 2) view.strides[axis] *= below(4) - 1;
    }
    views.push_back(view);
  }
  return views;
}

std::vector<Dims> shapes_of_three_axes(int64_t elements) {
  std::vector<Dims> shapes;
  for (int64_t a = 1; a <= elements; ++a) {
    for (int64_t b = 1; a * b <= elements; ++b) {
      if (elements % (a * b) == 0) shapes.push_back({a, b, elements / (a * b)});
    }
  }
  return shapes;
}

// If any strides give `shape` the addresses of `tensor`, they are the distances from the first element.
bool can_be_viewed(const Tensor& tensor, const Dims& shape) {
  const Dims wanted = addresses(tensor);
  Tensor candidate = tensor;
  candidate.shape = shape;
  candidate.strides = contiguous_strides(shape);
  for (int64_t& stride : candidate.strides) {
    stride = (wanted[stride % std::ssize(wanted)] - wanted[0]) / size_of(tensor.dtype);
  }
  return addresses(candidate) == wanted;
}

TEST(Tensor, IsViewedWheneverStridesExistForIt) {
  for (const Tensor& tensor : assorted_views()) {
    for (const Dims& shape : shapes_of_three_axes(tensor.numel())) {
      const Tensor view = tensor.try_view(shape).value_or(Tensor{});
      ASSERT_EQ(static_cast<bool>(view), can_be_viewed(tensor, shape))
          << tensor.shape << " with strides " << tensor.strides << " as " << shape;
      ASSERT_TRUE(!view || addresses(view) == addresses(tensor)) << tensor.strides << " as " << shape;
    }
  }
}

TEST(Tensor, IsContiguousWhenItsElementsFollowEachOther) {
  for (const Tensor& tensor : assorted_views()) {
    const Dims all = addresses(tensor);
    const auto apart = [&](int64_t a, int64_t b) { return b - a != size_of(tensor.dtype); };
    ASSERT_EQ(tensor.is_contiguous(), std::ranges::adjacent_find(all, apart) == all.end())
        << tensor.shape << " with strides " << tensor.strides;
  }
}

TEST(Tensor, NeverMissesAnOverlap) {
  for (const Tensor& tensor : assorted_views()) {
    const Dims all = addresses(tensor);
    const bool distinct = std::set(all.begin(), all.end()).size() == all.size();
    ASSERT_TRUE(distinct || tensor.may_overlap()) << tensor.shape << " with strides " << tensor.strides;
  }
  EXPECT_FALSE(packed({3, 4, 5}).slice(1, 1, 2).transposed(0, 2).may_overlap());
  EXPECT_FALSE(strided({1, 4}, {0, -1}).may_overlap());
}

TEST(Tensor, RowAlignmentIsThatOfItsWorstRow) {
  for (const Tensor& tensor : assorted_views()) {
    int64_t alignment = kVectorBytes;
    for (const int64_t address : addresses(tensor.select(-1, 0))) {
      while (address % alignment != 0) alignment /= 2;
    }
    ASSERT_EQ(tensor.row_alignment(), alignment) << tensor.shape << " with strides " << tensor.strides;
  }
  Tensor misaligned = packed({2, 8});
  misaligned.buffer_alignment = 4;
  EXPECT_EQ(misaligned.row_alignment(), 4);
}

TEST(Tensor, SlicesSelectsAndTransposes) {
  const Tensor matrix = packed({2, 3}, DType::kUInt8);
  EXPECT_EQ(addresses(matrix.slice(-1, 1, 2)), (Dims{1, 2, 4, 5}));
  EXPECT_EQ(addresses(matrix.select(0, 1)), (Dims{3, 4, 5}));
  EXPECT_EQ(addresses(matrix.transposed()), (Dims{0, 3, 1, 4, 2, 5}));
  EXPECT_TRUE(fails(Fault::kRuntime, {"slice"}, [&] { matrix.slice(1, 2, 2); }));
  EXPECT_TRUE(fails(Fault::kRuntime, {"view"}, [&] { matrix.transposed().view({6}); }));
}

TEST(Tensor, WithoutElementsHasEveryEmptyShape) {
  const Tensor empty = strided({3, 0, 5}, {7, 0, 2});
  EXPECT_TRUE(empty.is_contiguous());
  EXPECT_FALSE(empty.may_overlap());
  EXPECT_EQ(empty.view({0, 9}).shape, (Dims{0, 9}));
  EXPECT_EQ(packed({4, 0}).rows(), 4);
}

TEST(Tensor, CountsPast32Bits) {
  const Tensor tensor = packed({int64_t{1} << 20, int64_t{1} << 14}, DType::kBFloat16);
  EXPECT_EQ(tensor.numel(), int64_t{1} << 34);
  EXPECT_EQ(tensor.select(0, int64_t{1} << 19).offset, int64_t{1} << 34);
}

TEST(Tensor, OverlayStaysInside) {
  const Tensor bytes = packed({32}, DType::kUInt8).slice(0, 16, 16);
  EXPECT_EQ(addresses(bytes.overlay(8, DType::kFloat32, {2})), (Dims{24, 28}));
  EXPECT_TRUE(fails(Fault::kRuntime, {"overlay"}, [&] { bytes.overlay(8, DType::kFloat32, {3}); }));
}

}  // namespace
}  // namespace ng

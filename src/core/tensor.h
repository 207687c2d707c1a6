// A view of a buffer that has no address yet. Ops are planned on these, and a Program binds them when it
// runs.
#pragma once

#include <optional>
#include <ostream>
#include <vector>

#include "core/dtype.h"

namespace ng {

struct Dims : std::vector<int64_t> {
  using vector::vector;

  int64_t product() const;
  // A copy whose last entry is `last`.
  Dims with_last(int64_t last) const;
};
std::ostream& operator<<(std::ostream& out, const Dims& dims);

Dims contiguous_strides(const Dims& shape);

// The width of the widest load or store, in bytes.
inline constexpr int64_t kVectorBytes = 16;

// A default-constructed Tensor is absent, which is how optional arguments are left out.
struct Tensor {
  int buffer = -1;
  int64_t offset = 0;                       // In bytes, from the start of the buffer.
  int64_t buffer_alignment = kVectorBytes;  // A power of two, at most kVectorBytes.
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;  // In elements.

  // A contiguous tensor at the start of `buffer`, which need not hold it: it can be looked at, but not bound.
  static Tensor stand_in(DType dtype, const Dims& shape, int buffer = 0);

  explicit operator bool() const { return buffer >= 0; }
  // The same view of the same buffer.
  bool operator==(const Tensor&) const = default;
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const { return shape.product(); }
  // Negative axes count from the end, here and below.
  int64_t size(int axis) const { return shape.at(wrap(axis)); }
  int64_t stride(int axis) const { return strides.at(wrap(axis)); }
  // Seen as a matrix: the last axis is the columns, and all others are the rows.
  int64_t rows() const { return shape.with_last(1).product(); }
  int64_t cols() const { return size(-1); }

  bool is_contiguous() const;
  bool has_contiguous_rows() const { return cols() <= 1 || stride(-1) == 1; }
  // The largest power of two, up to kVectorBytes, that divides the address of every row.
  int64_t row_alignment() const;
  // Whether every row is contiguous and starts on a vector boundary. True of an absent tensor.
  bool has_aligned_rows() const {
    return !*this || (has_contiguous_rows() && row_alignment() == kVectorBytes);
  }
  // Whether the strides may send two indices to one address, which rules out writing.
  bool may_overlap() const;

  Tensor slice(int axis, int64_t begin, int64_t count) const;
  // Drops `axis`, at position `index`.
  Tensor select(int axis, int64_t index) const;
  Tensor transposed(int first = -2, int second = -1) const;
  // Runs backwards along `axis`.
  Tensor flipped(int axis) const;
  // Its first element, at every index of `new_shape`.
  Tensor repeated(const Dims& new_shape) const;
  // The same elements in another shape, if the strides allow that without a copy.
  std::optional<Tensor> try_view(const Dims& new_shape) const;
  Tensor view(const Dims& new_shape) const;
  // A contiguous tensor of another type, laid over this one's memory from `byte_offset` on.
  Tensor overlay(int64_t byte_offset, DType new_dtype, const Dims& new_shape) const;

 private:
  size_t wrap(int axis) const { return static_cast<size_t>(axis < 0 ? axis + rank() : axis); }
};

// The element type's name in kernel source, or that of `none` for an absent tensor.
inline const char* kernel_type(const Tensor& tensor) {
  return tensor ? kernel_type(tensor.dtype) : "ng::none";
}

}  // namespace ng

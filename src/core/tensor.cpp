#include "core/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace ng {

int64_t Dims::product() const { return std::accumulate(begin(), end(), int64_t{1}, std::multiplies<>()); }

Dims Dims::with_last(int64_t last) const {
  Dims result = *this;
  result.at(size() - 1) = last;
  return result;
}

std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '[';
  for (size_t i = 0; i < dims.size(); ++i) out << (i == 0 ? "" : ", ") << dims[i];
  return out << ']';
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides(shape.size());
  int64_t step = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = step;
    step *= std::max<int64_t>(shape[i], 1);
  }
  return strides;
}

Tensor Tensor::stand_in(DType dtype, const Dims& shape, int buffer) {
  return {.buffer = buffer, .dtype = dtype, .shape = shape, .strides = contiguous_strides(shape)};
}

bool Tensor::is_contiguous() const {
  const Dims dense = contiguous_strides(shape);
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] != 1 && strides[i] != dense[i]) return numel() == 0;
  }
  return true;
}

int64_t Tensor::row_alignment() const {
  int64_t alignment = std::gcd(buffer_alignment, offset);
  for (int axis = 0; axis + 1 < rank(); ++axis) {
    if (size(axis) > 1) alignment = std::gcd(alignment, stride(axis) * size_of(dtype));
  }
  return alignment;
}

bool Tensor::may_overlap() const {
  if (numel() == 0) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) > 1) axes.emplace_back(std::abs(stride(axis)), size(axis));
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [step, count] : axes) {
    if (step <= reach) return true;
    reach += step * (count - 1);
  }
  return false;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t count) const {
  ensure(begin >= 0 && count >= 0 && begin + count <= size(axis), "a slice lies inside its tensor");
  Tensor result = *this;
  result.offset += begin * stride(axis) * size_of(dtype);
  result.shape[wrap(axis)] = count;
  return result;
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor result = slice(axis, index, 1);
  const auto position = static_cast<std::ptrdiff_t>(wrap(axis));
  result.shape.erase(result.shape.begin() + position);
  result.strides.erase(result.strides.begin() + position);
  return result;
}

Tensor Tensor::transposed(int first, int second) const {
  Tensor result = *this;
  std::swap(result.shape.at(wrap(first)), result.shape.at(wrap(second)));
  std::swap(result.strides.at(wrap(first)), result.strides.at(wrap(second)));
  return result;
}

Tensor Tensor::flipped(int axis) const {
  if (size(axis) <= 1) return *this;
  Tensor result = *this;
  result.offset += (size(axis) - 1) * stride(axis) * size_of(dtype);
  result.strides[wrap(axis)] = -stride(axis);
  return result;
}

Tensor Tensor::repeated(const Dims& new_shape) const {
  Tensor result = *this;
  result.shape = new_shape;
  result.strides = Dims(new_shape.size(), 0);
  return result;
}

std::optional<Tensor> Tensor::try_view(const Dims& new_shape) const {
  ensure(new_shape.product() == numel(), "a view has as many elements as its tensor");
  Tensor result = *this;
  result.shape = new_shape;
  result.strides = contiguous_strides(new_shape);
  if (is_contiguous()) return result;

  // From the innermost axis out, carve the new axes from runs of old axes that are evenly spaced.
  int old_axis = rank();
  int64_t left = 1;
  int64_t step = 1;
  for (size_t axis = new_shape.size(); axis-- > 0;) {
    while (left % new_shape[axis] != 0) {
      if (size(--old_axis) == 1) continue;
      if (left == 1) step = stride(old_axis);
      if (stride(old_axis) != step * left) return std::nullopt;
      left *= size(old_axis);
    }
    result.strides[axis] = step;
    step *= new_shape[axis];
    left /= new_shape[axis];
  }
  return result;
}

Tensor Tensor::view(const Dims& new_shape) const {
  std::optional<Tensor> result = try_view(new_shape);
  if (!result) ensure(false, "a tensor's strides allow the view that is taken of it");
  return std::move(result).value_or(Tensor{});
}

Tensor Tensor::overlay(int64_t byte_offset, DType new_dtype, const Dims& new_shape) const {
  ensure(
      is_contiguous() && byte_offset + new_shape.product() * size_of(new_dtype) <= numel() * size_of(dtype),
      "an overlay lies inside its tensor");
  return {buffer,    offset + byte_offset,         buffer_alignment, new_dtype,
          new_shape, contiguous_strides(new_shape)};
}

}  // namespace ng

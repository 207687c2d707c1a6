// Copies, casts and fills. Kernels take matrices with contiguous rows; these bring any other layout to them.
#pragma once

#include <functional>

#include "runtime/program.h"

namespace ng::ops {

// Any strides. Floating-point types up to FP32 convert to each other; others must agree. Where the two
// have different innermost axes, the copy goes tile by tile.
void copy(Program& program, const Tensor& source, const Tensor& destination);
void fill_zero(Program& program, const Tensor& tensor);

// These return `tensor` itself, or a view of it, when they can, and pass an absent tensor through.

// Contiguous, aligned to a vector, and of type `dtype`.
Tensor dense(Program& program, const Tensor& tensor, DType dtype);
inline Tensor dense(Program& program, const Tensor& tensor) { return dense(program, tensor, tensor.dtype); }
// Of type `dtype`, with any strides.
Tensor cast(Program& program, const Tensor& tensor, DType dtype);
// The same elements in another shape.
inline Tensor reshape(Program& program, const Tensor& tensor, const Dims& shape) {
  if (!tensor) return tensor;
  return (tensor.try_view(shape) ? tensor : dense(program, tensor)).view(shape);
}
// Of shape [rows, cols], with contiguous rows.
Tensor as_matrix(Program& program, const Tensor& tensor);

// Lets `write` fill a matrix with contiguous rows, and sees that the values end up in `destination`.
void write_matrix(Program& program, const Tensor& destination,
                  const std::function<void(const Tensor&)>& write);

}  // namespace ng::ops

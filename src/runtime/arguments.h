// A kernel's parameter struct, with its pointers left open until the program runs.
#pragma once

#include <cstddef>
#include <type_traits>
#include <vector>

#include "core/tensor.h"

namespace ng {

struct ArgumentBytes {
  // Says that the pointer at byte `field` of the struct is byte `offset` of `buffer`.
  struct Binding {
    size_t field;
    int buffer;
    int64_t offset;
  };

  std::vector<std::byte> bytes;
  std::vector<Binding> bindings;
};

// The CPU twin and the CUDA kernel of an op take the same struct:
//
//   Arguments<ScaleParams> args;
//   args->count = x.numel();
//   args.bind(args->x, x);
template <class Params>
class Arguments : public ArgumentBytes {
  static_assert(std::is_trivially_copyable_v<Params>);

 public:
  Arguments() { bytes.resize(sizeof(Params)); }

  Params* operator->() { return reinterpret_cast<Params*>(bytes.data()); }
  const Params* operator->() const { return reinterpret_cast<const Params*>(bytes.data()); }
  Params& operator*() { return *operator->(); }
  const Params& operator*() const { return *operator->(); }

  // An absent tensor leaves the pointer null.
  template <class T>
  void bind(T*& field, const Tensor& tensor) {
    const auto position = static_cast<size_t>(reinterpret_cast<const std::byte*>(&field) - bytes.data());
    if (tensor) bindings.push_back({position, tensor.buffer, tensor.offset});
  }

  // Takes a matrix or a vector.
  void bind(MatrixRef& field, const Tensor& tensor) {
    if (!tensor) return;
    ensure(tensor.rank() <= 2 && (tensor.has_contiguous_rows() || tensor.numel() == 0),
           "a kernel gets a matrix with contiguous rows");
    field.stride = tensor.rank() == 2 ? tensor.stride(0) : 0;
    field.dtype = tensor.dtype;
    bind(field.data, tensor);
  }
};

}  // namespace ng

// DLPack tensors as the arguments of a program.
#pragma once

#include <dlpack/dlpack.h>

#include <string_view>

#include "runtime/program.h"

namespace ng {

inline void* address_of(const DLTensor& tensor) {
  return tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

// `op` and `name` are for messages.
Target target_of(std::string_view op, std::string_view name, const DLTensor& tensor);
// Declares `tensor` as the program's next argument, having checked its device, dtype and address.
Tensor declare_argument(Program& program, std::string_view op, std::string_view name, const DLTensor& tensor);
// Whether a plan that was made for `planned` on `target` is right for `tensor`.
bool matches(const Tensor& planned, const Target& target, const DLTensor& tensor);

}  // namespace ng

// Lends a pass's memory to the framework, for the length of a call.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include "core/dtype.h"
#include "runtime/target.h"

namespace ng::bindings {

// A contiguous tensor of bytes, of INT32 or of a wide type.
inline tvm::ffi::Tensor lend(const Target& target, void* data, DType dtype, const tvm::ffi::Shape& shape) {
  struct Loan {
    void* data;

    void AllocData(DLTensor* tensor) const { tensor->data = data; }  // NOLINT(readability-identifier-naming)
    static void FreeData(DLTensor* /*tensor*/) {}                    // NOLINT(readability-identifier-naming)
  };
  DLDataTypeCode code = dtype == DType::kBFloat16 ? kDLBfloat : kDLFloat;
  if (!is_wide(dtype)) code = dtype == DType::kUInt8 ? kDLUInt : kDLInt;
  const DLDataType type{static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
  const DLDevice device = target.cuda ? DLDevice{kDLCUDA, target.device} : DLDevice{kDLCPU, 0};
  return tvm::ffi::Tensor::FromNDAlloc(Loan{data}, shape, type, device);
}

}  // namespace ng::bindings

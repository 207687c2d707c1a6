// Properties of the element types, and dispatch on them.
#pragma once

#include <ostream>

#include "core/error.h"
#include "core/formats.h"

namespace ng {

int64_t size_of(DType dtype);
// The storage type's name in kernel source.
const char* kernel_type(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

constexpr bool is_fp8(DType dtype) { return dtype == DType::kE4M3 || dtype == DType::kE5M2; }
// FP32, FP16 or BF16: the types that ops take and return.
constexpr bool is_wide(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Calls `function` with a value of the storage type of a floating-point `dtype`.
template <class Function>
void dispatch_float(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat16:
      return function(f16{});
    case DType::kBFloat16:
      return function(bf16{});
    case DType::kE4M3:
      return function(e4m3{});
    case DType::kE5M2:
      return function(e5m2{});
    default:
      ensure(false, "a floating-point kernel gets a floating-point tensor");
  }
}

}  // namespace ng

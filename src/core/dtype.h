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
// The types of indices, offsets and counts.
constexpr bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }
// FP32, FP16 or BF16: the types that ops take and return.
constexpr bool is_wide(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}
// Those and FP64, which convolutions take too.
constexpr bool is_real(DType dtype) { return is_wide(dtype) || dtype == DType::kFloat64; }
// The type that arithmetic on a real type is done in. In kernels it is Real<T>.
constexpr DType accumulator_of(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

// Calls `function` with a value of the storage type of a real `dtype`.
template <class Function>
void dispatch_real(DType dtype, Function function) {
  switch (dtype) {
    case DType::kFloat64:
      return function(double{});
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat16:
      return function(f16{});
    case DType::kBFloat16:
      return function(bf16{});
    default:
      ensure(false, "a kernel on real numbers gets a tensor of them");
  }
}

// The same for the types that FP32 holds exactly.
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

// The base of every header that both the host compiler and NVRTC read. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
#define NG_PORTABLE __device__ __forceinline__
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#else
#include <bit>
#include <cstdint>
#define NG_PORTABLE inline
#endif

namespace ng {

#ifdef __CUDACC_RTC__
NG_PORTABLE uint32_t bits_of(float value) { return __float_as_uint(value); }
NG_PORTABLE float float_of(uint32_t bits) { return __uint_as_float(bits); }
#else
NG_PORTABLE uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
NG_PORTABLE float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }
#endif

NG_PORTABLE constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
NG_PORTABLE constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

inline constexpr int kWarpSize = 32;

// Element types. The floating-point ones have storage types in formats.h.
enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kUInt8, kInt32, kInt64, kFloat64 };

// What a kernel sees of a matrix whose rows are contiguous. A null `data` means that it is absent.
struct MatrixRef {
  void* data;
  int64_t stride;  // Elements from one row to the next.
  DType dtype;     // Read by the CPU back end; CUDA kernels are specialised on it.
};

}  // namespace ng

// Hopper's asynchronous products of 16-bit matrices, which four warps issue together. They need sm_90a.
//
// Each warp holds 16 of the 64 rows of the sums, in the registers that mma() would use. A matrix in shared
// memory is made of panels whose rows have 128 bytes; chunk c of row r lies at chunk c ^ (r % 8), and a panel
// is aligned to 1024 bytes.
#pragma once

#include "runtime/cuda/mma.cuh"

namespace ng {

// A matrix in shared memory, as the instructions name it.
struct Panels {
  uint32_t low;

  __device__ Panels(const void* first, int panel_bytes)
      : low(shared_address(first) % (1U << 18) / 16 | panel_bytes / 16 << 16) {}
  // `bytes` leads to a row that is a multiple of 8, and to a chunk that is even.
  __device__ uint64_t at(int bytes) const {
    constexpr uint64_t kEightRowsApart = 1024 / 16;
    constexpr uint64_t kSwizzled = 1;
    return kSwizzled << 62 | kEightRowsApart << 32 | (low + bytes / 16);
  }
};

// Where to keep a value for each column of the sums. A thread holds pairs of columns that are 8 apart, and
// can then read two pairs' values at once.
__device__ inline int place_of_column(int col) {
  return col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2;
}

// Lets products read what this thread has written to shared memory. A barrier must follow.
__device__ inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Comes before products whose registers other instructions have touched.
__device__ inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending groups.
template <int kPending = 0>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Reads shared memory here, among the functions above, and not where the values are used.
__device__ inline Floats<4> read_now(const float* shared) {
  Floats<4> x;
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "r"(shared_address(shared)));
  return x;
}

// Keeps the compiler from moving a register's uses across the functions above.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <int N>
__device__ void pin_all(Floats<4> (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) pin(sums[i / 4][i % 4]);
}

#define NG_SUMS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define NG_SUMS_32(i) NG_SUMS_8(i), NG_SUMS_8(i + 1), NG_SUMS_8(i + 2), NG_SUMS_8(i + 3)
#define NG_SUMS_64(i) NG_SUMS_32(i), NG_SUMS_32(i + 4)
#define NG_SUMS_128(i) NG_SUMS_64(i), NG_SUMS_64(i + 8)
#define NG_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NG_NAMES_64 \
  NG_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NG_NAMES_128                                                                 \
  NG_NAMES_64                                                                        \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NG_WGMMA_OF(type, n, operands, ...)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NG_NAMES_##n \
               "}, " operands ";"                                                                \
               : NG_SUMS_##n(0)                                                                  \
               : __VA_ARGS__)
#define NG_WGMMA(n, ...)                   \
  if constexpr (kColumns == n) {           \
    if constexpr (kSame<T, bf16>) {        \
      NG_WGMMA_OF("bf16", n, __VA_ARGS__); \
    } else {                               \
      NG_WGMMA_OF("f16", n, __VA_ARGS__);  \
    }                                      \
  }

// Starts c[64 x kColumns] = a[64 x 16] * b[kColumns x 16]^T, plus c if kAdds. With kTransposed, the rows of
// both operands' panels run along the sum.
template <class T, int kColumns, bool kAdds, bool kTransposed = false>
__device__ void wgmma(Floats<4>* c, uint64_t a, uint64_t b) {
  static_assert(sizeof(T) == 2 && (kColumns == 32 || kColumns == 64 || kColumns == 128));
  NG_WGMMA(32, "%16, %17, %18, 1, 1, %19, %19", "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kTransposed}))
  NG_WGMMA(64, "%32, %33, %34, 1, 1, %35, %35", "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kTransposed}))
  NG_WGMMA(128, "%64, %65, %66, 1, 1, %67, %67", "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kTransposed}))
}

// Starts c[64 x kColumns] += a[64 x 16] * b[16 x kColumns], with `a` in registers.
template <class T, int kColumns>
__device__ void wgmma(Floats<4>* c, const Words<4>& a, uint64_t b) {
  static_assert(sizeof(T) == 2 && (kColumns == 64 || kColumns == 128));
  NG_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  NG_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

// Starts c[64 x kColumns] = a[64 x 16] * b[kColumns x 16]^T, plus c if kAdds, with `a` in registers.
template <class T, int kColumns, bool kAdds>
__device__ void wgmma_dots(Floats<4>* c, const Words<4>& a, uint64_t b) {
  static_assert(sizeof(T) == 2 && kColumns == 128);
  NG_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, 0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
           "n"(int{kAdds}))
}

#define NG_FP8_WGMMA_OF(types, n, operands, ...)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32." types " {" NG_NAMES_##n "}, " operands \
                                                                                         ", 1, 1;"      \
               : NG_SUMS_##n(0)                                                                         \
               : __VA_ARGS__)
#define NG_FP8_WGMMA(n, ...)                          \
  if constexpr (kColumns == n) {                      \
    if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) { \
      NG_FP8_WGMMA_OF("e4m3.e4m3", n, __VA_ARGS__);   \
    } else if constexpr (kSame<A, e4m3>) {            \
      NG_FP8_WGMMA_OF("e4m3.e5m2", n, __VA_ARGS__);   \
    } else {                                          \
      static_assert(kSame<B, e4m3>);                  \
      NG_FP8_WGMMA_OF("e5m2.e4m3", n, __VA_ARGS__);   \
    }                                                 \
  }

// Starts c[64 x kColumns] = a[64 x 32] * b[kColumns x 32]^T in FP8, plus c if kAdds. The hardware keeps some
// 14 bits of these sums, and truncates.
template <class A, class B, int kColumns, bool kAdds>
__device__ void wgmma_fp8(Floats<4>* c, uint64_t a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 128);
  NG_FP8_WGMMA(64, "%32, %33, %34", "l"(a), "l"(b), "n"(int{kAdds}))
  NG_FP8_WGMMA(128, "%64, %65, %66", "l"(a), "l"(b), "n"(int{kAdds}))
}

// The same with `a` in registers, each of which holds four neighbours.
template <class A, class B, int kColumns, bool kAdds>
__device__ void wgmma_fp8(Floats<4>* c, const Words<4>& a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 128);
  NG_FP8_WGMMA(64, "{%32, %33, %34, %35}, %36, %37", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
               "n"(int{kAdds}))
  NG_FP8_WGMMA(128, "{%64, %65, %66, %67}, %68, %69", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),
               "n"(int{kAdds}))
}

#undef NG_FP8_WGMMA
#undef NG_FP8_WGMMA_OF
#define NG_NAMES_256                                                                             \
  NG_NAMES_128                                                                                   \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define NG_WIDE_WGMMA(shape, layouts)                                                                     \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0; wgmma.mma_async.sync.aligned.m64n256" shape \
               " {" NG_NAMES_256 "}, %128, %129, adds, 1, 1" layouts "; }"                                \
               : NG_SUMS_128(0), NG_SUMS_128(16)                                                          \
               : "l"(a), "l"(b), "r"(int{adds}), "n"(int{kTransposedA}), "n"(int{kTransposedB}))

// Starts c[64 x 256] = a * b^T over 32 bytes of the sum, plus c if `adds`. The rows of a transposed
// operand's panels run along the sum's other axis, which only 16-bit types allow.
template <class A, class B, bool kTransposedA, bool kTransposedB>
__device__ void wgmma_wide(Floats<4>* c, uint64_t a, uint64_t b, bool adds) {
  static_assert(sizeof(A) == 2 ? kSame<A, B> : !kTransposedA && !kTransposedB);
  if constexpr (kSame<A, bf16>) {
    NG_WIDE_WGMMA("k16.f32.bf16.bf16", ", %131, %132");
  } else if constexpr (kSame<A, f16>) {
    NG_WIDE_WGMMA("k16.f32.f16.f16", ", %131, %132");
  } else if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) {
    NG_WIDE_WGMMA("k32.f32.e4m3.e4m3", "");
  } else if constexpr (kSame<A, e4m3>) {
    NG_WIDE_WGMMA("k32.f32.e4m3.e5m2", "");
  } else {
    static_assert(kSame<B, e4m3>);
    NG_WIDE_WGMMA("k32.f32.e5m2.e4m3", "");
  }
}

#undef NG_WIDE_WGMMA
#undef NG_NAMES_256
#undef NG_WGMMA
#undef NG_WGMMA_OF
#undef NG_NAMES_128
#undef NG_NAMES_64
#undef NG_NAMES_32
#undef NG_SUMS_128
#undef NG_SUMS_64
#undef NG_SUMS_32
#undef NG_SUMS_8

}  // namespace ng

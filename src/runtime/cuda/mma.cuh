// Warp-wide tensor-core products of 16-bit matrices, and the moves that feed them. All need only sm_80.
//
// A register holds a pair of neighbours from an 8x8 block: those in row lane / 4, from column 2 * (lane % 4).
#pragma once

#include "runtime/cuda/vectors.cuh"

namespace ng {

// Registers that each hold an 8x8 block.
template <int N>
struct Words {
  uint32_t words[N];

  __device__ uint32_t& operator[](int i) { return words[i]; }
  __device__ const uint32_t& operator[](int i) const { return words[i]; }
};

// c[16x8] += a[16x16] * b[16x8]. a is {top left, bottom left, top right, bottom right}. b0 and b1 are the
// transposes of b's top and bottom. c is the top block's pair, then the bottom one's.
template <class T>
__device__ void mma(Floats<4>& c, const Words<4>& a, uint32_t b0, uint32_t b1) {
#define NG_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>) {
    NG_MMA("bf16");
  } else {
    static_assert(kSame<T, f16>);
    NG_MMA("f16");
  }
#undef NG_MMA
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Reads four blocks from shared memory. Lane 8 * i + r gives the address of the 16 bytes of block i's row r.
template <bool kTransposed = false>
__device__ Words<4> load_blocks(const void* row) {
  Words<4> b;
#define NG_LDMATRIX(suffix)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                             \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (kTransposed) {
    NG_LDMATRIX(".trans");
  } else {
    NG_LDMATRIX("");
  }
#undef NG_LDMATRIX
  return b;
}

__device__ inline uint32_t transpose_block(uint32_t block) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(block));
  return result;
}

// Starts to fill kSize aligned bytes of shared memory, 4, 8 or 16: from `source` if `inside`, and otherwise
// with zeros. The instruction could take a part, but compute-sanitizer counts that as a read of the whole.
template <int kSize = 16>
__device__ void copy_async(void* destination, const void* source, bool inside = true) {
#define NG_CP_ASYNC(cache)                                                                                \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(destination)), \
               "l"(source), "n"(kSize), "r"(inside ? kSize : 0)                                           \
               : "memory")
  if constexpr (kSize == 16) {
    NG_CP_ASYNC("cg");
  } else {
    NG_CP_ASYNC("ca");  // Only the largest size can pass L1 by.
  }
#undef NG_CP_ASYNC
}

// Ends a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last kPending groups. Other threads see the data after a barrier.
template <int kPending = 0>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ng

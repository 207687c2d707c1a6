// Runs of elements in registers: wide loads and stores, and conversions by the hardware's paired
// instructions.
#pragma once

#include "core/formats.h"

namespace ng {

template <class R, int N, int kAlignment = alignof(R)>
struct alignas(kAlignment) Values {
  R values[N];

  __device__ R& operator[](int i) { return values[i]; }
  __device__ const R& operator[](int i) const { return values[i]; }

  __device__ void operator+=(const Values& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other[i];
  }
  __device__ friend Values operator+(Values a, const Values& b) {
    a += b;
    return a;
  }
  __device__ Values operator*(const Values& other) const {
    Values product;
#pragma unroll
    for (int i = 0; i < N; ++i) product[i] = values[i] * other[i];
    return product;
  }
  __device__ Values operator*(R factor) const {
    Values product;
#pragma unroll
    for (int i = 0; i < N; ++i) product[i] = values[i] * factor;
    return product;
  }
};

template <int N>
using Floats = Values<float, N>;

// N elements as they lie in memory. Kernels load many of these before they unpack the first, which keeps
// loads in flight at the least cost in registers. N is 1, or fills whole words.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed {
  static_assert(sizeof(T) * N % 4 == 0);
  uint32_t words[sizeof(T) * N / 4];
};

template <class T>
struct Packed<T, 1> {
  T element;
};

__device__ inline bool is_aligned(const void* address, int bytes = 16) {
  return reinterpret_cast<uint64_t>(address) % bytes == 0;
}

// The address must be aligned to the size of the run, or to 16 bytes.
template <class T, int N>
__device__ Packed<T, N> load(const void* data, int64_t index) {
  return *reinterpret_cast<const Packed<T, N>*>(static_cast<const T*>(data) + index);
}

template <class T, int N>
__device__ Packed<T, N> load(const MatrixRef& matrix, int64_t row, int64_t col) {
  return load<T, N>(matrix.data, row * matrix.stride + col);
}

template <class T, int N>
__device__ void store(void* data, int64_t index, const Packed<T, N>& packed) {
  *reinterpret_cast<Packed<T, N>*>(static_cast<T*>(data) + index) = packed;
}

// The same for global memory that this kernel does not read back. The compiler splits an assignment into
// words, and does not always join them again, so whole vectors are spelled out.
template <class T, int N>
__device__ void store_global(void* data, int64_t index, const Packed<T, N>& packed) {
  if constexpr (N > 1 && sizeof(packed) % 16 == 0) {
    const size_t address = __cvta_generic_to_global(static_cast<T*>(data) + index);
#pragma unroll
    for (int i = 0; i < sizeof(packed) / 16; ++i) {
      const uint32_t* words = packed.words + 4 * i;
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address + 16 * i), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
  } else {
    store(data, index, packed);
  }
}

template <class T, int N>
__device__ void store(const MatrixRef& matrix, int64_t row, int64_t col, const Packed<T, N>& packed) {
  store_global(matrix.data, row * matrix.stride + col, packed);
}

// Two values, rounded and side by side in the low bits.
template <class T>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else if constexpr (NG_CAPABILITY < 89) {
    word = T::encode(low).bits | T::encode(high).bits << 8;
  } else {
    uint16_t pair;
    if constexpr (kSame<T, e4m3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    word = pair;
  }
  return word;
}

// Four FP8 values. Spelled as one statement, the second conversion merges with the first at no cost.
template <class T>
__device__ uint32_t pack_four(const float* x) {
  uint32_t word;
#define NG_PACK_FOUR(type)                                                                         \
  asm("{ .reg .b16 low, high; cvt.rn.satfinite." type "x2.f32 low, %2, %1; cvt.rn.satfinite." type \
      "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"                                            \
      : "=r"(word)                                                                                 \
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]))
  if constexpr (NG_CAPABILITY < 89) {
    word = __byte_perm(pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]), 0x5410);
  } else if constexpr (kSame<T, e4m3>) {
    NG_PACK_FOUR("e4m3");
  } else {
    NG_PACK_FOUR("e5m2");
  }
#undef NG_PACK_FOUR
  return word;
}

template <class T, int N>
__device__ Packed<T, N> pack(const Floats<N>& x) {
  Packed<T, N> packed;
  if constexpr (N == 1 && kSame<T, float>) {
    packed.element = x[0];
  } else if constexpr (N == 1) {
    packed.element.bits = pack_pair<T>(x[0], 0.0F);
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(packed) / 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        packed.words[i] = bits_of(x[i]);
      } else if constexpr (sizeof(T) == 2) {
        packed.words[i] = pack_pair<T>(x[2 * i], x[2 * i + 1]);
      } else {
        packed.words[i] = pack_four<T>(x.values + 4 * i);
      }
    }
  }
  return packed;
}

// The element at `position` in a word.
template <class T>
__device__ float unpack_element(uint32_t word, int position) {
  if constexpr (kSame<T, float>) {
    return float_of(word);
  } else if constexpr (kSame<T, bf16>) {
    return float_of(position == 0 ? word << 16 : word & 0xFFFF0000U);
  } else if constexpr (kSame<T, f16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(word >> 16 * position)));
    return value;
  } else if constexpr (kSame<T, e5m2>) {
    return unpack_element<f16>(word >> 8 * position << 8, 0);  // The upper byte of an FP16.
  } else {
    const uint32_t byte = word >> 8 * position;
    const float value = unpack_element<f16>((byte & 0x80) << 8 | (byte & 0x7F) << 7, 0) * 256.0F;
    return (byte & 0x7F) == 0x7F ? float_of(0x7FFFFFFFU) : value;
  }
}

template <class T, int N>
__device__ Floats<N> unpack(const Packed<T, N>& packed) {
  Floats<N> x;
  if constexpr (N == 1 && kSame<T, float>) {
    x[0] = packed.element;
  } else if constexpr (N == 1) {
    x[0] = unpack_element<T>(packed.element.bits, 0);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = unpack_element<T>(packed.words[i / kPerWord], i % kPerWord);
  }
  return x;
}

template <class T>
__device__ float load_one(const void* data, int64_t index) {
  return unpack(load<T, 1>(data, index))[0];
}

template <class T>
__device__ void store_one(void* data, int64_t index, float value) {
  store(data, index, pack<T>(Floats<1>{value}));
}

// The same for kernels that take FP64 too. Run is N Values of Real<T>, with any alignment.
// `packed` is passed by value: through a reference, memcpy would read global memory a byte at a time.
template <class Run, class T, int N>
__device__ Run widen(const Packed<T, N> packed) {
  static_assert(sizeof(Run) == N * sizeof(Real<T>));
  Run x;
  if constexpr (kSame<T, Real<T>>) {
    memcpy(&x, &packed, sizeof(x));
  } else {
    const Floats<N> floats = unpack(packed);
    memcpy(&x, &floats, sizeof(x));
  }
  return x;
}

template <class T, int N, int kAlignment>
__device__ Packed<T, N> narrow(const Values<Real<T>, N, kAlignment>& x) {
  if constexpr (kSame<T, Real<T>>) {
    Packed<T, N> packed;
    memcpy(&packed, &x, sizeof(x));
    return packed;
  } else {
    Floats<N> floats;
    memcpy(&floats, &x, sizeof(x));
    return pack<T>(floats);
  }
}

template <class T>
__device__ Real<T> load_real(const void* data, int64_t index) {
  if constexpr (kSame<T, double>) {
    return static_cast<const double*>(data)[index];
  } else {
    return load_one<T>(data, index);
  }
}

template <class T>
__device__ void store_real(void* data, int64_t index, Real<T> value) {
  if constexpr (kSame<T, double>) {
    static_cast<double*>(data)[index] = value;
  } else {
    store_one<T>(data, index, value);
  }
}

}  // namespace ng

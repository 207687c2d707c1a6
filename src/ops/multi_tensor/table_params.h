// Lists of tensors as one launch sees them, and the narrow formats that optimizer states are kept in.
#pragma once

#include "core/formats.h"
#include "ops/search_params.h"

namespace ng {

inline constexpr int kTableRows = 256;
inline constexpr int kTableThreads = 256;
inline constexpr int kTableRun = 4;                  // The neighbouring elements that one thread takes.
inline constexpr int kScaledBlock = 32 * kTableRun;  // Those that share a scale: one warp's runs.
inline constexpr int kTableSweep = kTableThreads * kTableRun;

// Contiguous elements. If there are scales, an element stands for itself times that of its block.
struct ListedArray {
  void* data;
  float* scales;
};

// A row holds one tensor of each list, and is cut into chunks, one for each block or CPU task. The table
// travels in the launch's parameters, so there is none to keep in step on the device.
template <int kLists>
struct TensorTable {
  struct Row {
    int64_t size;
    ListedArray arrays[kLists];
  };

  int count;
  int chunk_size;
  DType dtypes[kLists];  // Read by the CPU back end; CUDA kernels are specialised on them.
  int first_chunks[kTableRows + 1];
  Row rows[kTableRows];

  NG_PORTABLE int chunks() const { return first_chunks[count]; }

  NG_PORTABLE int row_of(int chunk) const {
    return partition_index<int>(1, count, [&](int i) { return first_chunks[i] <= chunk; }) - 1;
  }
};

// FP16 and FP8 are too narrow for a state without scales.
template <class T>
inline constexpr bool kTakesScales = kSame<T, f16> || kSame<T, e4m3>;

NG_PORTABLE uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFFU; }

// The least power of two that brings a block's largest magnitude within T's range. Values that are decoded
// and encoded again therefore stay as they are.
template <class T>
NG_PORTABLE float scale_of_block(uint32_t largest_bits) {
  constexpr int kLimit = kSame<T, f16> ? 0x477FE000 : 0x43E00000;  // 65504 and 448.
  constexpr int kLeast = -120;                                     // FP32 holds every code times this.
  const int exponent = (static_cast<int>(largest_bits) - kLimit + 0x7FFFFF) >> 23;
  return float_of(static_cast<uint32_t>((exponent < kLeast ? kLeast : exponent) + 127) << 23);
}

NG_PORTABLE float inverse_of_power(float power_of_two) {
  return float_of(0x7F000000U - bits_of(power_of_two));
}

// A rounding picks the value of T that stands for `x`, which is element `index` of its tensor.
struct NearestRounding {
  template <class T>
  NG_PORTABLE float apply(float x, int64_t /*index*/) const {
    return x;  // The store does that.
  }
};

// Goes up or down with the probabilities that keep the mean. Rounding to nearest would hold a moment still
// whenever its change is under half a step, as a decay of 0.999 always is in BF16. The noise depends on the
// seed and the index alone.
struct UnbiasedRounding {
  uint32_t seed;
  bool keeps_positive;  // For a value that will divide another.

  template <class T>
  NG_PORTABLE float apply(float x, int64_t index) const {
    if constexpr (kSame<T, float>) {
      return x;
    } else {
      // A run shares one hash, from which its elements' noises are a golden ratio apart.
      constexpr uint32_t kGolden = 0x9E3779B9U;
      const auto place = static_cast<uint32_t>(index);
      uint32_t noise = ((place / kTableRun) ^ (seed * kGolden)) * 0x85EBCA6BU;
      noise = (noise ^ (noise >> 15)) * 0xC2B2AE35U + place % kTableRun * kGolden;
      const auto cut = [&](float value) {
        return float_of((bits_of(value) + (noise >> (32 - T::kDropped))) >> T::kDropped << T::kDropped);
      };
      if (T::kRebias == 0) return magnitude_bits(x) > kInfinityBits ? x : cut(x);  // BF16 has FP32's range.
      const float least = float_of(T::kSmallestNormal - ((23U - T::kDropped) << 23));
      x = keeps_positive && x > 0 && x < least ? least : x;
      // Subnormals are spaced as the first binade is, so they are rounded there.
      const float lift = magnitude_bits(x) < T::kSmallestNormal
                             ? float_of(T::kSmallestNormal | (bits_of(x) & 0x80000000U))
                             : 0.0F;
      return magnitude_bits(x) > kInfinityBits ? x : cut(x + lift) - lift;
    }
  }
};

}  // namespace ng

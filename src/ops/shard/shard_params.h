// The arithmetic of a shard's strips, which the CPU and the GPU share. A strip is kStrip elements of one row
// of the matrix, from a multiple of kStrip on: so it lies in one rowwise block.
#pragma once

#include "ops/quantize/block_params.h"

namespace ng {

inline constexpr int kShardThreads = 256;

struct ShardParams {
  const void* values;
  int64_t start;
  int64_t count;
  int64_t cols;
  int64_t strips_in_row;
  int64_t first_strip;
  int64_t strips;
  DType rounding;
  bool columnwise;

  // A block's height and width are 2 to these powers.
  int row_shift;
  int col_shift;
  int64_t blocks_in_row;
  float* block_amax;
  float* tensor_amax;

  WriterParams tensor_rule;
  BlockParams block_rule;
  uint8_t* codes;
  ScalesRef scales;
  int64_t scale_lines;
  int64_t scales_in_line;

  NG_PORTABLE float* amax_at(int64_t row, int64_t col) const {
    return block_amax + (row >> row_shift) * blocks_in_row + (col >> col_shift);
  }
};

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Aligned {
  T elements[N];  // NOLINT(modernize-avoid-c-arrays): NVRTC has no std::array.

  NG_PORTABLE static bool suits(const void* address) {
    return reinterpret_cast<uint64_t>(address) % alignof(Aligned) == 0;
  }
};

template <class T>
class Strip {
 public:
  NG_PORTABLE Strip(const ShardParams& p, int64_t index)
      : p_(p),
        row_((p.first_strip + index) / p.strips_in_row),
        col_((p.first_strip + index - row_ * p.strips_in_row) * kStrip),
        offset_(row_ * p.cols + col_ - p.start),
        begin_(offset_ < 0 ? static_cast<int>(-offset_) : 0),
        end_(static_cast<int>(least(least(p.cols - col_, p.count - offset_), kStrip))) {
    const T* values = static_cast<const T*>(p.values);
    Aligned<T, kStrip> loaded{};
    if (is_whole() && Aligned<T, kStrip>::suits(values + offset_)) {
      loaded = *reinterpret_cast<const Aligned<T, kStrip>*>(values + offset_);
    } else {
      for (int i = 0; i < kStrip; ++i) loaded.elements[i] = holds(i) ? values[offset_ + i] : T{};
    }
    for (int i = 0; i < kStrip; ++i) values_.elements[i] = rounded(to_float(loaded.elements[i]));
  }

  // Calls raise(amax, bits) for each amax that these values bear on.
  template <Blocks kBlocks, class Raise>
  NG_PORTABLE void measure(Raise raise) const {
    constexpr bool kKeepsNan = kBlocks == Blocks::kMx || kBlocks == Blocks::kNvfp4;
    uint32_t of_numbers = 0;
    uint32_t of_block = 0;
    for (int i = 0; i < kStrip; ++i) {
      const uint32_t bits = bits_of(values_.elements[i]) & 0x7FFFFFFFU;
      const uint32_t number = bits > kInfinityBits ? 0 : bits;
      const uint32_t counted = kKeepsNan && bits > kInfinityBits ? 0x7FFFFFFFU : number;
      of_numbers = number > of_numbers ? number : of_numbers;
      of_block = counted > of_block ? counted : of_block;
      if (p_.columnwise && holds(i)) raise(p_.amax_at(row_, col_ + i), counted);
    }
    if (p_.tensor_amax != nullptr) raise(p_.tensor_amax, of_numbers);
    if (kBlocks != Blocks::kNone && !p_.columnwise) raise(p_.amax_at(row_, col_), of_block);
  }

  template <Blocks kBlocks>
  NG_PORTABLE void cast() const;

 private:
  NG_PORTABLE static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
  NG_PORTABLE bool holds(int i) const { return i >= begin_ && i < end_; }
  NG_PORTABLE bool is_whole() const { return end_ - begin_ == kStrip; }
  NG_PORTABLE float rounded(float value) const {
    if (p_.rounding == DType::kBFloat16) return bf16::encode(value).decode();
    return p_.rounding == DType::kFloat16 ? f16::encode(value).decode() : value;
  }

  const ShardParams& p_;
  int64_t row_;
  int64_t col_;
  int64_t offset_;  // In the shard, of the strip's first element. It may lie before the shard.
  int begin_;
  int end_;
  Aligned<float, kStrip> values_;
};

// That of the block which holds this element. NVFP4's multiplier is zero if the block has a NaN.
template <Blocks kBlocks>
NG_PORTABLE auto shard_scale(const ShardParams& p, int64_t row, int64_t col) {
  if constexpr (kBlocks == Blocks::kNone) {
    const float scale = writer_scale(p.tensor_rule);
    return BlockScale<float>{scale, 1.0F / scale};
  } else if constexpr (kBlocks == Blocks::kMx) {
    return mx_scale(*p.amax_at(row, col), p.block_rule.format);
  } else if constexpr (kBlocks == Blocks::kNvfp4) {
    const Nvfp4Scaler scaler(*p.tensor_amax);
    const float amax = *p.amax_at(row, col);
    const auto scale = from_float<e4m3>(scaler.scale(amax));
    return BlockScale<uint8_t>{bits_of(amax) > kInfinityBits ? 0.0F : scaler.multiplier(scale.decode()),
                               scale.bits};
  } else {
    return fp8_block_scale(p.block_rule, *p.amax_at(row, col), p.block_rule.format);
  }
}

template <class T>
template <Blocks kBlocks>
NG_PORTABLE void Strip<T>::cast() const {
  constexpr int kPerByte = codes_per_byte(kBlocks);
  using Bytes = Aligned<uint8_t, kStrip / kPerByte>;
  Bytes bytes{};
  float multiplier = shard_scale<kBlocks>(p_, row_, col_).multiplier;
  for (int i = 0; i < kStrip; ++i) {
    if (p_.columnwise && holds(i)) multiplier = shard_scale<kBlocks>(p_, row_, col_ + i).multiplier;
    const float scaled = values_.elements[i] * multiplier;
    if constexpr (kBlocks == Blocks::kNvfp4) {
      if (multiplier != 0.0F) bytes.elements[i / 2] |= e2m1_nearest(scaled) << (i % 2 * 4);
    } else {
      bytes.elements[i] =
          p_.block_rule.format == DType::kE4M3 ? e4m3::encode(scaled).bits : e5m2::encode(scaled).bits;
    }
  }
  const int64_t first = offset_ / kPerByte;
  if (is_whole() && Bytes::suits(p_.codes + first)) {
    *reinterpret_cast<Bytes*>(p_.codes + first) = bytes;
    return;
  }
  for (int i = 0; i < kStrip / kPerByte; ++i) {
    if (holds(i * kPerByte)) p_.codes[first + i] = bytes.elements[i];
  }
}

template <Blocks kBlocks>
NG_PORTABLE void write_shard_scale(const ShardParams& p, int64_t index) {
  if constexpr (kBlocks == Blocks::kNone) {
    record_scale(p.tensor_rule, writer_scale(p.tensor_rule));
  } else {
    const int64_t line = index / p.scales_in_line * block_height(kBlocks);
    const int64_t position = index % p.scales_in_line * block_length(kBlocks);
    p.scales.at<kBlocks>(line, position) =
        shard_scale<kBlocks>(p, p.columnwise ? position : line, p.columnwise ? line : position).stored;
  }
}

}  // namespace ng

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "ops/quantize/quantize_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using TileRow = std::array<float, kTileSize>;
using TileBytes = std::array<std::array<uint8_t, kTileSize>, kTileSize>;

NG_VECTORISED void add(const float* __restrict values, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += values[i];
}

NG_VECTORISED void multiply(float* values, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i) values[i] *= scale;
}

// Transposes 8x8 bytes in three rounds, which swap blocks of 4x4, 2x2 and 1x1 across the diagonal.
void transpose_block(const TileBytes& from, int64_t row, int64_t col, TileBytes& to) {
  std::array<uint64_t, 8> words{};
  for (int i = 0; i < 8; ++i) std::memcpy(&words[i], &from[row + i][col], 8);
  uint64_t mask = 0x00000000FFFFFFFFU;
#pragma GCC unroll 3
  for (int span = 4; span > 0; span /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if ((i & span) != 0) continue;
      const uint64_t difference = ((words[i] >> (8 * span)) ^ words[i + span]) & mask;
      words[i] ^= difference << (8 * span);
      words[i + span] ^= difference;
    }
    mask ^= mask << (4 * span);
  }
  for (int i = 0; i < 8; ++i) std::memcpy(&to[col + i][row], &words[i], 8);
}

uint8_t* byte_at(const MatrixRef& matrix, int64_t row, int64_t col) {
  return static_cast<uint8_t*>(matrix.data) + row * matrix.stride + col;
}

// Writes one half of one tile, a row at a time.
class TileWriter {
 public:
  TileWriter(const WriterParams& p, float scale, int64_t first_row, int64_t first_col, int64_t cols)
      : p_(p), scale_(scale), first_row_(first_row), first_col_(first_col), cols_(cols) {}

  void put(int64_t row, float* values) {
    if (p_.column_sums != nullptr) add(values, cols_, sums_.data());
    if (p_.plain.data != nullptr) cpu::store(p_.plain, row, first_col_, cols_, values);
    const bool quantized = p_.rowwise.data != nullptr || p_.columnwise.data != nullptr;
    if (!quantized && p_.amax == nullptr) return;
    cpu::round_to(p_.rounding, cols_, values);
    if (p_.amax != nullptr) amax_ = largest_magnitude(values, cols_, amax_);
    if (!quantized) return;
    multiply(values, cols_, scale_);
    uint8_t* codes = codes_[row - first_row_].data();
    cpu::store(codes, p_.format, 0, cols_, values);
    if (p_.rowwise.data != nullptr) std::memcpy(byte_at(p_.rowwise, row, first_col_), codes, cols_);
  }

  void finish(int64_t total_cols) {
    if (p_.amax != nullptr) raise_amax(p_.amax, amax_);
    if (p_.column_sums != nullptr) {
      std::copy_n(sums_.data(), cols_, p_.column_sums + first_row_ / kTileSize * total_cols + first_col_);
    }
    if (p_.columnwise.data == nullptr) return;
    const int64_t length = std::min<int64_t>(kTileSize, p_.columnwise_length - first_row_);
    TileBytes transposed;
    for (int64_t row = 0; row < length; row += 8) {
      for (int64_t col = 0; col < cols_; col += 8) transpose_block(codes_, row, col, transposed);
    }
    for (int64_t col = 0; col < cols_; ++col) {
      std::memcpy(byte_at(p_.columnwise, first_col_ + col, first_row_), transposed[col].data(), length);
    }
  }

 private:
  const WriterParams& p_;
  float scale_;
  int64_t first_row_;
  int64_t first_col_;
  int64_t cols_;
  float amax_ = 0;
  TileRow sums_{};
  TileBytes codes_{};
};

}  // namespace

NG_VECTORISED float largest_magnitude(const float* values, int64_t count, float amax) {
  // Magnitudes order as their bits do, and integer maxima vectorise.
  auto largest = static_cast<int32_t>(bits_of(amax));
  for (int64_t i = 0; i < count; ++i) {
    const auto magnitude = static_cast<int32_t>(bits_of(values[i]) & 0x7FFFFFFFU);
    largest = std::max(largest, std::cmp_greater(magnitude, int32_t{kInfinityBits}) ? 0 : magnitude);
  }
  return float_of(largest);
}

void raise_amax(float* amax, float value) {
  const std::atomic_ref<float> shared(*amax);
  float seen = shared.load();
  while (seen < value && !shared.compare_exchange_weak(seen, value)) {
  }
}

void for_each_tile(int64_t rows, int64_t cols, const GroupsRef& groups,
                   const std::function<void(const HostTile&)>& write) {
  const int64_t col_tiles = ceil_div(cols, kTileSize);
  const int64_t row_tiles = groups.count > 0 ? groups.left_over().first_tile : ceil_div(rows, kTileSize);
  cpu::parallel_for(row_tiles * col_tiles, [&](int64_t index) {
    const int64_t row_tile = index / col_tiles;
    const Group group = groups.count > 0 ? groups.owner(static_cast<int>(row_tile)) : Group{};
    write({group, (row_tile - group.first_tile) * kTileSize, index % col_tiles * kTileSize});
  });
}

void write_tiles_cpu(Program& program, const Producer& producer, const Arguments<WriterParams>& args,
                     const WriterParts& parts, const Arguments<Grouping>& grouping) {
  program.add({producer.arguments, args, grouping}, [produce = producer.cpu, halves = producer.halves, parts](
                                                        void** params, Stream) {
    const auto& whole = *static_cast<const WriterParams*>(params[1]);
    const auto& split = *static_cast<const Grouping*>(params[2]);
    const auto of_group = [&](const Group& g) {
      return split.groups.count > 0 ? split.of_group(whole, g) : whole;
    };
    for (int index = 0; parts.fp8 && index < std::max(split.groups.count, 1); ++index) {
      const WriterParams p = of_group({.index = index});
      record_scale(p, writer_scale(p));
    }
    for_each_tile(whole.rows, whole.cols, split.groups, [&](const HostTile& tile) {
      const WriterParams p = of_group(tile.group);
      const float scale = parts.fp8 ? writer_scale(p) : 1.0F;
      const int64_t cols = std::min<int64_t>(kTileSize, p.cols - tile.col);
      std::array writers{TileWriter(p, scale, tile.row, tile.col, cols),
                         TileWriter(p, scale, tile.row, p.cols + tile.col, cols)};
      std::array<TileRow, 2> values;
      for (int64_t row = tile.row; row < std::min(p.rows, tile.row + kTileSize); ++row) {
        produce(params[0],
                {tile.group.first_row + row, tile.col, cols, {values[0].data(), values[1].data()}});
        for (int half = 0; half < halves; ++half) writers[half].put(row, values[half].data());
      }
      for (int half = 0; half < halves; ++half) writers[half].finish(halves * p.cols);
    });
  });
}

}  // namespace ng::ops

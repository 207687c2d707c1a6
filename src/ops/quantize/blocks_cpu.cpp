// The block recipes' writer on the CPU: a tile's rows are quantized, and then those of its transpose.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "ops/quantize/quantize_backends.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using Line = std::array<float, kTileSize>;
using LineCodes = std::array<uint8_t, kTileSize>;

// A tile in one orientation. Values past the matrix's edges are zero.
struct Tile {
  int64_t first_line;
  int64_t first_position;
  int64_t count;  // Of lines.
  int64_t length;
  std::array<Line, kTileSize> lines;

  void reset(int64_t row, int64_t col, int64_t rows, int64_t cols) {
    first_line = row;
    first_position = col;
    count = rows;
    length = cols;
    if (rows < kTileSize || cols < kTileSize) lines.fill({});
  }
};

void transpose(const Tile& from, Tile& to) {
  to.reset(from.first_position, from.first_line, from.length, from.count);
  for (int64_t first = 0; first < to.length; first += kStrip) {
    for (int64_t line = 0; line < to.count; ++line) {
      for (int64_t i = first; i < first + kStrip; ++i) to.lines[line][i] = from.lines[i][line];
    }
  }
}

NG_VECTORISED void transform(Line& line) {
  for (int first = 0; first < kTileSize; first += kStrip) random_hadamard(&line[first]);
  cpu::round_to(DType::kBFloat16, kTileSize, line.data());
}

// NaN if any value is: its magnitude has the largest bits.
float largest_or_nan(const float* values, int count, float amax) {
  uint32_t largest = bits_of(amax);
  for (int i = 0; i < count; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7FFFFFFFU);
  return float_of(largest);
}

uint32_t e2m1_stochastic(float value_as_half, uint32_t noise) {
  const uint32_t half = f16::encode(value_as_half).bits;
  return (std::min(half & 0x7FFFU, kE2m1MaxAsHalf) + noise) >> kNoiseBits | (half >> 12 & 8);
}

template <Blocks kBlocks>
class LineWriter {
 public:
  LineWriter(const BlockParams& p, const BlockLines& out, const Tile& tile) : p_(p), out_(out), tile_(tile) {}

  void write() {
    const int64_t first_byte = tile_.first_position / codes_per_byte(kBlocks);
    const int64_t bytes = std::min<int64_t>(kTileSize / codes_per_byte(kBlocks), out_.bytes - first_byte);
    const int64_t length = std::min<int64_t>(kTileSize, out_.length - tile_.first_position);
    const int height = p_.square ? kLength : 1;
    for (int64_t line = 0; line < tile_.count; ++line) {
      if (line % height == 0) measure(line, height);
      LineCodes codes{};
      for (int first = 0; first < length; first += kLength) encode(line, first, codes);
      std::memcpy(
          static_cast<uint8_t*>(out_.codes.data) + (tile_.first_line + line) * out_.codes.stride + first_byte,
          codes.data(), bytes);
    }
  }

 private:
  static constexpr int kLength = block_length(kBlocks);

  void measure(int64_t first_line, int height) {
    amax_.fill(0.0F);
    for (int64_t line = first_line; line < first_line + height; ++line) {
      for (size_t block = 0; block < amax_.size(); ++block) {
        const float* values = &tile_.lines[line][block * kLength];
        amax_[block] = scale_dtype(kBlocks) == DType::kFloat32
                           ? largest_magnitude(values, kLength, amax_[block])
                           : largest_or_nan(values, kLength, amax_[block]);
      }
    }
  }

  void encode(int64_t line, int first, LineCodes& codes) const {
    const float* values = &tile_.lines[line][first];
    const float amax = amax_[first / kLength];
    auto& stored = out_.scales.template at<kBlocks>(tile_.first_line + line, tile_.first_position + first);
    if constexpr (kBlocks == Blocks::kNvfp4) {
      const auto scale = from_float<e4m3>(scaler_.scale(amax));
      stored = scale.bits;
      if (!std::isnan(amax)) encode_fp4(line, first, scaler_.multiplier(scale.decode()), codes);
    } else {
      const auto scale = fp8_scale(amax);
      stored = scale.stored;
      std::array<float, kLength> scaled;
      for (int i = 0; i < kLength; ++i) scaled[i] = values[i] * scale.multiplier;
      cpu::store(codes.data(), p_.format, first, kLength, scaled.data());
    }
  }

  auto fp8_scale(float amax) const {
    if constexpr (kBlocks == Blocks::kMx) {
      return mx_scale(amax, p_.format);
    } else {
      return fp8_block_scale(p_, amax, p_.format);
    }
  }

  void encode_fp4(int64_t line, int first, float multiplier, LineCodes& codes) const {
    const float* values = &tile_.lines[line][first];
    std::array<uint32_t, kStrip> nibbles{};
    if (p_.random_state == nullptr) {
      for (int i = 0; i < kStrip; ++i) nibbles[i] = e2m1_nearest(values[i] * multiplier);
    } else {
      const RandomBits bits =
          philox(p_.random_state, noise_counter(out_, tile_.first_line + line, tile_.first_position + first));
      for (int i = 0; i < kStrip; ++i) nibbles[i] = pair_noise(bits, i / 2) >> (i % 2 * 16) & 0xFFFFU;
      for (int i = 0; i < kStrip; ++i)
        nibbles[i] = e2m1_stochastic(values[i] * (multiplier * kE2m1AsHalf), nibbles[i]);
    }
    for (int i = 0; i < kStrip; i += 2) codes[(first + i) / 2] = nibbles[i] | nibbles[i + 1] << 4;
  }

  const BlockParams& p_;
  const BlockLines& out_;
  const Tile& tile_;
  Nvfp4Scaler scaler_{kBlocks == Blocks::kNvfp4 ? *out_.amax : 0.0F};
  std::array<float, kTileSize / kLength> amax_{};  // Of the current line's blocks.
};

NG_VECTORISED void write_lines(const BlockParams& p, Blocks blocks, const BlockLines& out, const Tile& tile) {
  dispatch(blocks, [&]<Blocks kBlocks> {
    if constexpr (kBlocks != Blocks::kNone) {
      LineWriter<kBlocks>(p, out, tile).write();
    } else {
      float amax = 0.0F;
      for (int64_t i = 0; i < tile.count; ++i)
        amax = largest_magnitude(tile.lines[i].data(), kTileSize, amax);
      raise_amax(out.amax, amax);
    }
  });
}

// Everything that is written of one half of one tile. `sums` is where its column sums go, if anywhere.
void write_tile(const BlockParams& p, const BlockParts& parts, Tile& tile, Tile& transposed, float* sums) {
  if (sums != nullptr) std::fill_n(sums, tile.length, 0.0F);
  for (int64_t row = 0; row < tile.count; ++row) {
    float* values = tile.lines[row].data();
    if (sums != nullptr) std::transform(sums, sums + tile.length, values, sums, std::plus());
    if (parts.plain) cpu::store(p.plain, tile.first_line + row, tile.first_position, tile.length, values);
    cpu::round_to(p.dtype, tile.length, values);
  }
  const bool measures = parts.blocks == Blocks::kNone;
  if (parts.rowwise || measures) write_lines(p, parts.blocks, p.rowwise, tile);
  if (!parts.columnwise && !measures) return;
  transpose(tile, transposed);
  for (int64_t col = 0; p.hadamard && col < transposed.count; ++col) transform(transposed.lines[col]);
  write_lines(p, parts.blocks, p.columnwise, transposed);
}

}  // namespace

void write_blocks_cpu(Program& program, const Producer& producer, const Arguments<BlockParams>& args,
                      const BlockParts& parts, const Arguments<Grouping>& grouping) {
  program.add({producer.arguments, args, grouping}, [produce = producer.cpu, halves = producer.halves,
                                                     transposed = producer.transposed,
                                                     parts](void** params, Stream) {
    const auto& whole = *static_cast<const BlockParams*>(params[1]);
    const auto& split = *static_cast<const Grouping*>(params[2]);
    for_each_tile(whole.rows, whole.cols, split.groups, [&](const HostTile& place) {
      thread_local std::vector<Tile> tiles(3);  // Two halves and a transpose: too large for some stacks.
      const auto& [group, row, col] = place;
      const BlockParams p = split.groups.count > 0 ? split.of_group(whole, group, parts.blocks) : whole;
      const int64_t rows = std::min<int64_t>(kTileSize, p.rows - row);
      const int64_t cols = std::min<int64_t>(kTileSize, p.cols - col);
      for (int half = 0; half < halves; ++half) tiles[half].reset(row, half * p.cols + col, rows, cols);
      for (int64_t i = 0; i < rows; ++i)
        produce(params[0],
                {group.first_row + row + i, col, cols, {tiles[0].lines[i].data(), tiles[1].lines[i].data()}});
      if (transposed) {
        transpose(tiles[0], tiles[2]);
        return write_tile(p, parts, tiles[2], tiles[0], nullptr);
      }
      for (int half = 0; half < halves; ++half) {
        const int64_t first_sum = (row / kTileSize * halves + half) * p.cols + col;
        write_tile(p, parts, tiles[half], tiles[2], parts.column_sums ? p.column_sums + first_sum : nullptr);
      }
    });
  });
}

}  // namespace ng::ops

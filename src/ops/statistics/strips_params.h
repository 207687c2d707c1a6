// Walks a matrix, or each group of its rows, in strips of 16 that lie along the lines of one orientation. A
// strip is within one block of every format, and is what a Hadamard transform mixes.
#pragma once

#include "ops/grouped/groups_params.h"
#include "ops/quantize/dequantize_params.h"

// NOLINTBEGIN(*-c-arrays): NVRTC has no std::array.
namespace ng {

static_assert(kGroupTile == kTileSize);
inline constexpr int kStripsInTile = kTileSize * kTileSize / kStrip;

// Rows count from the group's first.
struct StripPlace {
  int64_t row;
  int64_t col;
  int count;  // Zero past the matrix's edge.
};

struct StripTile {
  Group group;
  int64_t row;
  int64_t col;
  int rows;  // Zero if the tile is not in use.
  int cols;

  // Neighbouring strips are neighbours in a row of the matrix.
  NG_PORTABLE StripPlace strip(int index, bool columnwise) const {
    const int down = columnwise ? index / kTileSize * kStrip : index / (kTileSize / kStrip);
    const int across = columnwise ? index % kTileSize : index % (kTileSize / kStrip) * kStrip;
    if (down >= rows || across >= cols) return {};
    const int left = columnwise ? rows - down : cols - across;
    return {row + down, col + across, left < kStrip ? left : kStrip};
  }
};

// A wide matrix with any strides. One without groups is a single group.
struct GroupedMatrix {
  void* data;
  int64_t row_stride;
  int64_t col_stride;
  DType dtype;
  int64_t cols;
  GroupsRef groups;

  NG_PORTABLE int64_t tiles_across() const { return ceil_div(cols, kTileSize); }
  NG_PORTABLE int64_t tiles() const { return groups.most_tiles * tiles_across(); }

  NG_PORTABLE StripTile tile(int64_t index) const {
    const auto extent = [](int64_t left) { return static_cast<int>(left < kTileSize ? left : kTileSize); };
    const int down = static_cast<int>(index / tiles_across());
    const Group group = groups.owner(down);
    const int64_t row = int64_t{down - group.first_tile} * kTileSize;
    const int64_t col = index % tiles_across() * kTileSize;
    return {group, row, col, group.index < groups.count ? extent(group.rows - row) : 0, extent(cols - col)};
  }

  NG_PORTABLE int64_t index(const Group& group, int64_t row, int64_t col) const {
    return (group.first_row + row) * row_stride + col * col_stride;
  }
};

// Reads up to N elements, `step` apart, and zeros after them.
template <class T, int N = kStrip, class Decode>
NG_PORTABLE void read_run(const void* data, int64_t index, int64_t step, int count, Decode decode) {
  constexpr int kBytes = sizeof(T) * N < 16 ? sizeof(T) * N : 16;
  struct alignas(kBytes) Whole {
    T elements[N];
  };
  const T* first = static_cast<const T*>(data) + index;
  if (step == 1 && count == N && reinterpret_cast<uint64_t>(first) % kBytes == 0) {
    const Whole whole = *reinterpret_cast<const Whole*>(first);
    for (int i = 0; i < N; ++i) decode(i, whole.elements[i]);
  } else {
    for (int i = 0; i < N; ++i) decode(i, i < count ? first[i * step] : T{});
  }
}

// The same for a strip of any floating-point type up to FP32.
NG_PORTABLE void read_strip(const void* data, DType dtype, int64_t index, int64_t step, int count,
                            float* values) {
  const auto decode = [values](int i, auto element) { values[i] = to_float(element); };
  switch (dtype) {
    case DType::kBFloat16:
      return read_run<bf16>(data, index, step, count, decode);
    case DType::kFloat16:
      return read_run<f16>(data, index, step, count, decode);
    case DType::kE4M3:
      return read_run<e4m3>(data, index, step, count, decode);
    case DType::kE5M2:
      return read_run<e5m2>(data, index, step, count, decode);
    default:
      return read_run<float>(data, index, step, count, decode);
  }
}

// One orientation of a GroupedMatrix as a product reads it, in the layout of ops/grouped/grouped_tensor.h.
struct StripCodes {
  DequantizeParams operand;
  int64_t factor_stride;  // From one group's to the next.
  Blocks blocks;
  bool columnwise;
  bool hadamard;

  // Under the transform, a short strip spreads over all its codes.
  NG_PORTABLE int count(const StripPlace& place) const { return hadamard ? kStrip : place.count; }

  // Fills in the values that a strip's codes stand for, and returns the value of a code of 1.
  NG_PORTABLE float read(const Group& group, const StripPlace& place, float* values) const {
    const int64_t padded_row = int64_t{group.first_tile} * kGroupTile + place.row;
    const int64_t line = columnwise ? place.col : group.first_row + place.row;
    const int64_t position = columnwise ? padded_row : place.col;
    const MatrixRef& codes = operand.codes;
    if (blocks == Blocks::kNvfp4) {
      read_run<uint8_t, kStrip / 2>(codes.data, line * codes.stride + position / 2, 1, kStrip / 2,
                                    [values](int64_t i, uint8_t pair) {
                                      values[2 * i] = e2m1_value(pair);
                                      values[2 * i + 1] = e2m1_value(pair >> 4);
                                    });
    } else {
      read_strip(codes.data, codes.dtype, line * codes.stride + position, 1, place.count, values);
    }
    const float scale = block_scale(!columnwise && block_height(blocks) > 1 ? padded_row : line, position);
    TensorFactor own = operand.factor;
    if (own.scale != nullptr) own.scale += group.index * factor_stride;
    const float factor = own.value();
    for (int i = 0; i < kStrip; ++i) values[i] = values[i] * scale * factor;
    return scale * factor;
  }

  NG_PORTABLE float block_scale(int64_t line, int64_t position) const {
    switch (blocks) {
      case Blocks::kFp8Runs:
        return operand.block_scale<Blocks::kFp8Runs>(line, position);
      case Blocks::kFp8Squares:
        return operand.block_scale<Blocks::kFp8Squares>(line, position);
      case Blocks::kMx:
        return operand.block_scale<Blocks::kMx>(line, position);
      case Blocks::kNvfp4:
        return operand.block_scale<Blocks::kNvfp4>(line, position);
      default:
        return 1.0F;
    }
  }
};

}  // namespace ng
// NOLINTEND(*-c-arrays)

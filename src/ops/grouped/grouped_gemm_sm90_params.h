// The shape of Hopper's grouped product, which planning and the kernel share.
#pragma once

#include "ops/grouped/grouped_gemm_params.h"
#include "runtime/cuda/window_params.h"

namespace ng::grouped {

inline constexpr int kTileRows = kGroupTile;
inline constexpr int kTileCols = 256;
inline constexpr int kCluster = 2;
inline constexpr int kThreads = 384;
inline constexpr int kSharedBytes = 227 * 1024;

// The rows of the boxes: of an operand's lines, of the sum in a transposed one, and of a warp's results.
inline constexpr int kLineBox = 128;
inline constexpr int kSumBox = 64;
inline constexpr int kOutBox = 16;

// Where sums are kept.
enum class Sums : uint8_t {
  kWhole,     // In the tensor cores' own registers, which with FP8 hold fewer bits.
  kPromoted,  // Each 128 elements' sum is added to one in FP32,
  kSquares,   // times a scale for each of a's lines and one for each 128 of b's,
  kRuns,      // or one for each line of both.
};

struct Windows {
  Window a;
  Window b;
  Window out;
};

}  // namespace ng::grouped

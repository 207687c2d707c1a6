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

// A product that follows another takes over its multiprocessors as they fall idle, and waits for it only at
// the end.
enum class Overlap : uint8_t { kNone, kLeads, kFollows };

struct HopperParams {
  Window a;
  Window b;
  Window out;
  uint32_t* taken;  // How many pairs of tiles the clusters have taken. It starts at zero.
  Overlap overlap;
  char padding[55];  // NOLINT(*-c-arrays): to the size that a kernel's alignment of windows gives it.
};

}  // namespace ng::grouped

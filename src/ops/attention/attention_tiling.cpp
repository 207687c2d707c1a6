#include "ops/attention/attention_tiling.h"

#include <algorithm>
#include <optional>
#include <span>

namespace ng::ops {
namespace {

using namespace tiled;

constexpr int64_t kWidestBytes = 512;  // Of a head in a tile.
constexpr int64_t kRegisters = 65536;  // Of a multiprocessor.
constexpr int64_t kMostRegisters = 256;
constexpr int64_t kMostHeldRegisters = 192;
constexpr int kEnoughWarps = 8;  // With fewer on a multiprocessor, its tensor cores idle.

struct Candidate {
  int warps;
  int strips;
  int columns;
};

// The fastest first. Two strips halve the shared memory that a product reads.
constexpr Candidate kCandidates[] = {{4, 2, 64}, {4, 2, 32}, {4, 1, 64}, {8, 1, 64},
                                     {4, 1, 32}, {8, 1, 32}, {4, 1, 16}};
constexpr Candidate kWarpgroupCandidates[] = {{4, 2, 64}, {4, 1, 64}, {8, 1, 64}, {4, 1, 32}, {8, 1, 32}};
constexpr Candidate kFloatCandidates[] = {{4, 2, 32}, {4, 2, 16}, {4, 1, 32}, {8, 1, 32}, {4, 1, 16}};

// What a kernel holds besides its streamed tiles of keys and values, or their counterparts.
struct Needs {
  int sums;    // The columns of the results, in registers.
  int scores;  // Tiles of them, in registers.
  bool backward;
  int stages = 2;
  int64_t most_rows = 128;
};

bool is_vectors(const Tensor& tensor) {
  return tensor.has_aligned_rows() && (!tensor || tensor.cols() * size_of(tensor.dtype) % kVectorBytes == 0);
}

int width_of(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype);
  const int64_t panel = kPanelRowBytes / size;
  return static_cast<int>(std::clamp(round_up(tensor.cols(), panel), panel, kWidestBytes / size));
}

// All but the division of the scores.
AttentionTiling untiled(const AttentionPass& pass) {
  const bool aligned = std::ranges::all_of(
      std::initializer_list<const Tensor*>{&pass.query, &pass.key, &pass.value, &pass.out, &pass.grad_out,
                                           &pass.gradients.query, &pass.gradients.key, &pass.gradients.value},
      [](const Tensor* tensor) { return is_vectors(*tensor); });
  const TileShape shape{.key_width = width_of(pass.key), .value_width = width_of(pass.value)};
  uint32_t features = 0;
  if (aligned) features |= kAligned;
  if (pass.key.cols() > shape.key_width || pass.value.cols() > shape.value_width) features |= kSliced;
  if (pass.bias || pass.alibi || pass.scale <= 0 || pass.query.dtype == DType::kFloat32)
    features |= kAdjusted;
  if (pass.hidden) features |= kHidden;
  if (pass.query_extents.padding || pass.key_extents.padding) features |= kHoles;
  if (pass.dropout != 0) features |= kDropout;
  if (pass.page_table) features |= kPaged;
  return {pass.query.dtype, pass.bias ? std::optional(pass.bias.dtype) : std::nullopt, features, shape};
}

// Whether each score takes much code, which two strips would only make slower to compile.
bool is_intricate(const AttentionTiling& tiling) {
  return (tiling.features & (kAligned | kSliced | kHidden | kDropout)) != kAligned || tiling.bias;
}

// The registers that a thread wants besides those of its sums and scores, as ptxas has reported them.
int64_t working_registers(const AttentionTiling& tiling, const Needs& needs) {
  if (tiling.dtype == DType::kFloat32) return int64_t{48} * (1 + tiling.shape.strips);
  if (is_intricate(tiling) || (tiling.features & kAdjusted) != 0) return 96;
  return tiling.features == (kAligned | kWarpgroups) && !needs.backward ? 40 : 64;
}

// Nothing if the tiles do not fit.
std::optional<AttentionTiling> fit(const Target& target, AttentionTiling tiling, const Needs& needs,
                                   const Candidate& candidate) {
  TileShape& shape = tiling.shape;
  shape = {candidate.warps, candidate.strips, candidate.columns,
           needs.stages,    shape.key_width,  shape.value_width};
  const int64_t key_bytes = shape.key_width * size_of(tiling.dtype);
  const int64_t both_bytes = key_bytes + shape.value_width * size_of(tiling.dtype);
  const int64_t column_bytes = both_bytes + (needs.backward ? int64_t{sizeof(RowStatistics)} : 0);
  tiling.shared_memory =
      shape.rows() * (needs.backward ? both_bytes : key_bytes) + column_bytes * shape.columns * shape.stages;

  if (tiling.shared_memory > target.shared_memory || shape.rows() > needs.most_rows ||
      (shape.strips > 1 && is_intricate(tiling))) {
    return std::nullopt;
  }

  const int64_t held = shape.strips * (needs.sums + needs.scores * shape.columns) / 2;
  const int64_t wanted = held + working_registers(tiling, needs);
  // With wgmma, no operand passes through registers, and wider tiles repay a few spills.
  if ((tiling.features & kWarpgroups) != 0 ? held > kMostHeldRegisters : wanted > kMostRegisters)
    return std::nullopt;
  const int64_t registers = std::min(wanted, kMostRegisters);
  const int64_t blocks =
      std::min(target.blocks_that_fit(tiling.shared_memory), kRegisters / (registers * shape.threads()));
  shape.least_blocks = static_cast<int>(blocks);
  tiling.resident_blocks = blocks * target.multiprocessors;
  return tiling;
}

// The first that keeps a multiprocessor busy, or else the first that fits.
std::optional<AttentionTiling> best_of(const Target& target, const AttentionTiling& tiling,
                                       const Needs& needs, std::span<const Candidate> candidates) {
  std::optional<AttentionTiling> first;
  for (const Candidate& candidate : candidates) {
    const std::optional<AttentionTiling> fitted = fit(target, tiling, needs, candidate);
    if (fitted && fitted->shape.least_blocks * candidate.warps >= kEnoughWarps) return fitted;
    if (!first) first = fitted;
  }
  return first;
}

AttentionTiling for_many_rows(const Target& target, const AttentionTiling& tiling, const Needs& needs) {
  if (target.has_wgmma() && tiling.dtype != DType::kFloat32) {
    AttentionTiling on_hopper = tiling;
    on_hopper.features |= kWarpgroups;
    if (const auto found = best_of(target, on_hopper, needs, kWarpgroupCandidates)) return *found;
  }
  const auto found = tiling.dtype == DType::kFloat32 ? best_of(target, tiling, needs, kFloatCandidates)
                                                     : best_of(target, tiling, needs, kCandidates);
  if (!found)
    fail(Fault::kRuntime, "attention: no tile fits in {} bytes of shared memory.", target.shared_memory);
  return *found;
}

}  // namespace

std::string AttentionTiling::name() const {
  return format("ng::tiled::Tiling<{}, {}, {}, {}, {}, {}, {}, {}, {}, {}>", kernel_type(dtype),
                bias ? kernel_type(*bias) : "ng::none", features, shape.warps, shape.strips, shape.columns,
                shape.stages, shape.key_width, shape.value_width, shape.least_blocks);
}

AttentionTiling forward_tiling(const Target& target, const AttentionPass& pass, int64_t rows) {
  const AttentionTiling tiling = untiled(pass);
  const Needs needs{
      .sums = tiling.shape.value_width, .scores = 1, .backward = false, .most_rows = rows <= 64 ? 64 : 128};
  // Decoding waits for memory alone. Small blocks, many to a multiprocessor, keep the most of it in flight.
  if (rows <= 32) {
    if (const auto found = fit(target, tiling, needs, {rows <= 16 ? 1 : 2, 1, 32})) return *found;
  }
  return for_many_rows(target, tiling, needs);
}

AttentionTiling backward_tiling(const Target& target, const AttentionPass& pass, uint32_t gradients) {
  const AttentionTiling tiling = untiled(pass);
  const int sums = (gradients != kOfValue ? tiling.shape.key_width : 0) +
                   ((gradients & kOfValue) != 0 ? tiling.shape.value_width : 0);
  return for_many_rows(target, tiling, {sums, gradients == kOfValue ? 1 : 2, true});
}

AttentionTiling bias_gradient_tiling(const Target& target, const AttentionPass& pass) {
  return for_many_rows(target, untiled(pass), {.sums = 0, .scores = 3, .backward = true, .stages = 1});
}

bool joins_key_and_value(const AttentionPass& pass) {
  return width_of(pass.key) + width_of(pass.value) <= 256;
}

}  // namespace ng::ops

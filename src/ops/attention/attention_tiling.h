// The tuning of the CUDA kernels: which tiles serve a pass on a target.
#pragma once

#include <optional>
#include <string>

#include "ops/attention/attention_pass.h"
#include "ops/attention/attention_tiling_params.h"

namespace ng::ops {

// The host's side of Tiling in attention_tiles.cuh.
struct AttentionTiling {
  DType dtype;
  std::optional<DType> bias;
  uint32_t features;
  tiled::TileShape shape{};
  int64_t shared_memory = 0;
  int64_t resident_blocks = 0;  // On the whole device.

  std::string name() const;
};

// `rows` is the queries that a sequence is expected to have, times the heads that are folded together.
AttentionTiling forward_tiling(const Target& target, const AttentionPass& pass, int64_t rows);
// `gradients` is as attention_backward.cu takes it.
AttentionTiling backward_tiling(const Target& target, const AttentionPass& pass, uint32_t gradients);
AttentionTiling bias_gradient_tiling(const Target& target, const AttentionPass& pass);

// Whether a thread's registers hold its share of the gradients of both keys and values.
bool joins_key_and_value(const AttentionPass& pass);

}  // namespace ng::ops

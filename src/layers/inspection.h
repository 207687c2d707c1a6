// What a debugger asks of a linear stage: to measure its tensors, and to change how its products read them.
#pragma once

#include <optional>
#include <vector>

#include "ops/quantize/quantize.h"

namespace ng::layers {

// The three operands, and the three results before any residual is added.
enum class Role : uint8_t { kInput, kWeight, kGradOutput, kOutput, kGradInput, kGradWeight };

// Joins statistics of a tensor to `records[row]`, where `records` is one of the pass's logs.
struct Probe {
  Role role = Role::kInput;
  // Compare the tensor with this orientation's codes. If it has none, nothing is recorded.
  bool coded = false;
  bool columnwise = false;
  std::optional<ops::Quantizer> trial;  // Makes those codes, in place of the ones that the product reads.
  int64_t block_rows = 0;               // As in ops::Measurement.
  int64_t block_cols = 0;
  int64_t log = 0;
  int64_t row = 0;
};

// Takes the place of the recipe's quantizer for one orientation. A result is always faked, and rowwise.
struct Override {
  Role role = Role::kInput;
  bool columnwise = false;
  ops::Quantizer quantizer;  // It has no state.
  bool fake = false;         // The product reads the codes' values, in the activations' type.
};

struct Inspection {
  std::vector<Probe> probes;
  std::vector<Override> overrides;
  // The forward pass's, each FP64 [rows, experts or 1, kStatistics]. A pass that has none measures nothing.
  std::vector<Tensor> logs;
};

}  // namespace ng::layers

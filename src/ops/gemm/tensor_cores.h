// Which tensor cores multiply which quantized operands.
#pragma once

#include <string>

#include "ops/quantize/operand.h"

namespace ng::ops {

enum class TensorCores : uint8_t {
  kNone,
  kFp8,        // From 8.9 on, with a scale for each tensor.
  kFp8Blocks,  // Hopper alone, with FP32 scales for blocks of 128.
  kMx,         // From Blackwell on. They also take blocks of 128 whose scales are powers of two.
  kNvfp4,      // From Blackwell on.
};

// Those that the target has for one operand's format. Devices newer than Blackwell are taken to be like it.
TensorCores tensor_cores_for(const Target& target, Blocks blocks, bool power_of_two);
// Those that can multiply these two, and pass their self-check.
TensorCores tensor_cores_for(const Target& target, const Operand& a, const Operand& b);

// Why cuBLASLt's block-scaled product on these cores cannot be trusted, or "" if it can. The first call for a
// device compares a small product with the portable path's, on a stream of its own, and warns on stderr if
// they differ. A target without a device passes.
std::string self_check(const Target& target, TensorCores cores);

}  // namespace ng::ops

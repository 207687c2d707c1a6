// Decides from a few small products whether block-scaled tensor cores can be trusted.
#pragma once

#include <functional>
#include <limits>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "ops/gemm/tensor_cores.h"
#include "ops/quantize/quantize.h"
#include "runtime/cache.h"

namespace ng::ops {

// One product to try.
struct Trial {
  Scaling scaling;
  DType format = DType::kE4M3;  // Of the first operand's FP8 codes.
  DType result = DType::kBFloat16;
  bool square = false;  // The second operand's blocks.
};

struct TrialResults {
  std::vector<float> portable;
  std::vector<float> on_cores;
};

class SelfCheck {
 public:
  // An Error of Fault::kRuntime from it counts against the cores.
  using Multiply = std::function<TrialResults(const Target&, TensorCores, const Trial&)>;

  SelfCheck(Multiply multiply, std::ostream& warnings)
      : multiply_(std::move(multiply)), warnings_(&warnings) {}

  // As self_check(). It tries, and warns, once for each device and kind of cores.
  std::string verdict(const Target& target, TensorCores cores);

 private:
  std::string find_fault(const Target& target, TensorCores cores) const;

  Multiply multiply_;
  std::ostream* warnings_;
  Cache<std::string> verdicts_{std::numeric_limits<size_t>::max()};
};

}  // namespace ng::ops

// The two stages that every optimizer's step is built from.
#pragma once

#include "ops/optimizer/optimizer.h"

namespace ng::ops {

enum class Update : uint8_t { kAdam, kSgd, kMuonMomentum, kMuonDescent };

// Checks what all optimizers ask of them.
std::vector<Weights> checked_weights(std::string_view op, std::span<const Weights> weights);
// Returns the step's StepCoefficients, as bytes.
Tensor begin_step(Program& program, std::string_view op, const StepOptions& options);
void update_weights(Program& program, Update rule, const Tensor& coefficients,
                    std::span<const Weights> weights, float rate_factor = 1);

void update_weights_cpu(const UpdateParams& p, Update rule, bool has_remainders);

}  // namespace ng::ops

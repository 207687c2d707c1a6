// Chooses each token's experts from its logits, and weights them, in FP32.
//
// Equal candidates go to the lowest index, NaN ranks above every number, and both devices choose alike.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

enum class ScoreFunction : uint8_t { kSoftmax, kSigmoid };

// Which experts get a probability, and which scores it is divided by the sum of.
enum class Weighting : uint8_t {
  kChosenAmongChosen,  // A single sigmoid is left as it is.
  kChosenAmongAll,
  kAllAmongAll,  // For the balancing loss.
};

struct Router {
  int64_t topk = 1;
  ScoreFunction function = ScoreFunction::kSoftmax;
  Weighting weighting = Weighting::kChosenAmongChosen;
  float scale = 1;
  // With groups, experts come from the `group_topk` equal runs whose best topk / group_topk add up highest.
  int64_t groups = 0;
  int64_t group_topk = 0;
  Tensor bias;  // Optional, [experts]: added to sigmoids for the choice alone.
};

// `logits` and `probs` are [..., experts], and `mask` is bytes [tokens, experts]: one where chosen.
void route(Program& program, std::string_view op, const Router& router, const Tensor& logits,
           const Tensor& probs, const Tensor& mask);

// Reads neither the groups nor the bias. kAllAmongAll needs no mask.
void route_backward(Program& program, std::string_view op, const Router& router, const Tensor& logits,
                    const Tensor& mask, const Tensor& grad_probs, const Tensor& grad_logits);

}  // namespace ng::ops

#pragma once

#include "layers/pass.h"
#include "ops/router/balance_loss.h"
#include "ops/router/router.h"

namespace ng::layers {

// The result is the probabilities, and the mask is a report.
void plan_route(Pass& pass, const ops::Router& router, const Tensor& logits);

void plan_balance_loss(Pass& pass, const ops::BalanceLoss& problem, const Tensor& probs);

}  // namespace ng::layers

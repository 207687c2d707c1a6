// Reads the parts that the descriptions of many passes share, and those of backward passes.
#pragma once

#include "bindings/spec.h"
#include "ops/activation/activation.h"
#include "ops/dropout/dropout.h"
#include "ops/norm/norm.h"
#include "ops/quantize/quantize.h"
#include "ops/quantize/scale_update.h"

namespace ng::bindings {

ops::Norm read_norm(const Spec& spec);
ops::Activation read_activation(std::string_view op, const Spec& spec);
// That which `owner` holds under "dropout", or none.
ops::Dropout optional_dropout(const Spec& owner);
ops::Quantizer read_quantizer(const Spec& spec);
// That of its field `state`.
ops::ScaleState optional_state(const Spec& owner);
// Plans the pass that follows `earlier`.
void plan_backward(const layers::Pass& earlier, layers::Pass& pass, const Spec& spec);

}  // namespace ng::bindings

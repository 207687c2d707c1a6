// Hands the descriptions of the Transformer's passes to the layers.
#pragma once

#include "bindings/spec.h"
#include "ops/quantize/quantize.h"

namespace ng::bindings {

ops::Quantizer read_quantizer(const Spec& spec);
layers::BackwardArguments read_backward(const Spec& spec);

}  // namespace ng::bindings

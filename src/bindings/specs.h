// Hands the descriptions of the Transformer's passes to the layers.
#pragma once

#include "bindings/spec.h"

namespace ng::bindings {

layers::BackwardArguments read_backward(const Spec& spec);

}  // namespace ng::bindings

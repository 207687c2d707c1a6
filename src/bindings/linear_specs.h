// Reads the descriptions of linear stages.
#pragma once

#include "bindings/spec.h"
#include "layers/linear.h"

namespace ng::bindings {

layers::LinearOptions read_linear(const Spec& spec);
// That of a pass with the fields x, recipe, dtype and tf32.
layers::Precision read_precision(const Spec& pass);

}  // namespace ng::bindings

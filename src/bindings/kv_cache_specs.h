#pragma once

#include "bindings/spec.h"
#include "layers/cached_step.h"

namespace ng::bindings {

layers::CachedStep read_cached_step(const Spec& spec);

}  // namespace ng::bindings

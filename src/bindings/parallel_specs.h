#pragma once

#include "bindings/spec.h"
#include "layers/sharding.h"

namespace ng::bindings {

// Those that `owner` holds under `key`, or one process alone.
ops::Ranks optional_ranks(const Spec& owner, const char* key = "ranks");
// That which `owner` holds under "sharding", or none.
layers::Sharding optional_sharding(const Spec& owner);

}  // namespace ng::bindings

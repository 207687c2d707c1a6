#pragma once

#include "bindings/spec.h"
#include "layers/sharding.h"

namespace ng::bindings {

// Those that `owner` holds under "ranks", or one process alone.
ops::Ranks optional_ranks(const Spec& owner);
// That which `owner` holds under "sharding", or none.
layers::Sharding optional_sharding(const Spec& owner);

}  // namespace ng::bindings

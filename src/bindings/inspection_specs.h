#pragma once

#include "bindings/spec.h"
#include "layers/inspection.h"

namespace ng::bindings {

// That which `linear` holds under "inspection", or an empty one.
layers::Inspection optional_inspection(const Spec& linear);

}  // namespace ng::bindings

#pragma once

#include "bindings/spec.h"
#include "ops/qk_norm/qk_norm.h"

namespace ng::bindings {

ops::Rope read_rope(const Spec& spec);
ops::QkNorm read_qk_norm(const Spec& spec);

}  // namespace ng::bindings

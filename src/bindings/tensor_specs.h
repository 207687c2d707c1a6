// Reads the descriptions of weights and quantized tensors, and of the quantizers that Python defines.
#pragma once

#include "bindings/spec.h"
#include "layers/weight.h"

namespace ng::bindings {

layers::WeightOptions read_weight(const Spec& spec);
// `function` takes the three matrices of ops::CustomMatrices, with None for an absent one.
ops::CustomQuantizer custom_quantizer(const ffi::Function& function);

}  // namespace ng::bindings

// How the three products of a linear stage are computed.
#pragma once

#include "ops/quantize/quantize.h"

namespace ng::layers {

struct Recipe {
  // These hold no state: each linear stage binds its own.
  ops::Quantizer input;
  ops::Quantizer weight;
  ops::Quantizer grad_output;

  // GemmOptions::fast_accumulation for y = x * w^T, grad_x = grad_y * w, and grad_w = grad_y^T * x.
  bool fast_forward = false;
  bool fast_input_gradient = false;
  bool fast_weight_gradient = false;
};

// What every stage of one pass shares.
struct Precision {
  Recipe recipe;
  DType dtype = DType::kFloat32;  // Of activations, and of operands that are not quantized.
  bool converts = false;  // Inputs and weights may have another type, as under the framework's autocast.
  bool tf32 = false;
};

}  // namespace ng::layers

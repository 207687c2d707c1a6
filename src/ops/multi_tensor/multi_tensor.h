// Scaling and norms over lists of tensors, which may differ in shape, strides and type, and may be empty.
#pragma once

#include <span>
#include <string_view>

#include "runtime/program.h"

namespace ng::ops {

// A wide tensor; or FP16 or E4M3 codes with an FP32 scale for every 128 elements, in the order of their
// indices. Whatever writes the codes chooses the scales, which are powers of two.
struct Scaled {
  Tensor values;
  Tensor scales;
};

struct ListScaling {
  float factor = 1;
  Tensor factor_tensor;  // Optional, one FP32 number: a further factor.
  Tensor not_finite;     // Optional, one int32. It is set to 1 if an input or a product is not finite.
};

// outputs[i] = inputs[i] * factor. An output may be its input.
void scale_tensors(Program& program, std::string_view op, const ListScaling& scaling,
                   std::span<const Scaled> inputs, std::span<const Scaled> outputs);

// The L2 norms of the inputs times the factor, summed in a fixed order. `total` is one FP32 number and `each`
// has one for every input; both are optional. Here `not_finite` tells of the norms.
void norm_tensors(Program& program, std::string_view op, const ListScaling& scaling,
                  std::span<const Tensor> inputs, const Tensor& total, const Tensor& each);

}  // namespace ng::ops

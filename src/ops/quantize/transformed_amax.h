#pragma once

#include "ops/quantize/quantize.h"

namespace ng::ops {

// Writes the two amaxes of an NVFP4 quantizer that has a Hadamard transform, and no codes. The producer's row
// pass, if it has one, writes `plain`.
void measure_transformed(Program& program, const Producer& producer, const Quantizer& quantizer,
                         const Tensor& plain);

}  // namespace ng::ops

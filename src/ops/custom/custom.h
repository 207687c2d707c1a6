// Formats that the caller defines. A step of the program hands it a matrix, and takes back the values that
// its codes stand for, in FP32. So such a format works in every layer, at the speed of an FP32 product.
#pragma once

#include <string_view>

#include "ops/gemm/gemm.h"

namespace ng::ops {

// What operand.h's functions of these names do for a quantizer that has a `custom` function.
Quantized quantize_custom(Program& program, const Producer& producer, const CustomQuantizer& function,
                          const Usage& usage);
int64_t custom_storage_bytes(int64_t rows, int64_t cols);
Quantized stored_custom(const Tensor& storage, int64_t rows, int64_t cols);

// gemm() for operands of any two kinds. Unless it takes them as they are, both are widened to FP32.
void gemm_mixed(Program& program, std::string_view op, const Operand& a, const Operand& b, const Tensor& out,
                const GemmOptions& options);

}  // namespace ng::ops

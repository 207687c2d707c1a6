// out = a * b^T + bias + addend, summed in FP32 and rounded once. Some of cuBLASLt's kernels also
// round before they add the bias, or an addend that is out itself.
//
// Quantized operands run on tensor cores for their format where the GPU has them. Elsewhere they are widened,
// which is exact, and multiplied in the wider type; so every recipe runs on every device, from the same
// quantized bits.
#pragma once

#include <string_view>

#include "ops/quantize/operand.h"
#include "runtime/library.h"

namespace ng::ops {

// Two products in a row, of which the second depends on nothing that the first does. Where a kernel
// allows it, the second starts in the first one's last wave.
struct ProductPair {
  size_t after_first = 0;  // The program's step count, if the first lets it.
};

struct GemmOptions {
  Tensor bias;    // [n]; it is first rounded to the type of out.
  Tensor addend;  // Like out, and may be out itself.
  // With per-tensor scales, FP8 tensor cores may keep their sums at reduced precision for the whole product,
  // and not only for a stretch.
  bool fast_accumulation = false;
  bool tf32 = false;  // A GPU may round FP32 operands to TF32.
  ProductPair* pair = nullptr;
};

// a is [m, k], b is [n, k] and out is [..., n] with m rows. The operands are both quantized, in any ways, or
// of one high-precision type. `op` is the name for messages.
void gemm(Program& program, std::string_view op, const Operand& a, const Operand& b, const Tensor& out,
          const GemmOptions& options = {});

LibraryInfo cublas_info();

}  // namespace ng::ops

// Matrix products, in high precision, FP8 or FP4.
#ifndef NARROWGAUGE_GEMM_H_
#define NARROWGAUGE_GEMM_H_

#include "narrowgauge/quantize.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

typedef struct ng_gemm_options {
  size_t struct_size;
  const DLTensor* bias;    // Optional, wide [n]. It is first rounded to the dtype of `out`.
  const DLTensor* addend;  // Optional, of the shape and dtype of `out`. It may be `out` itself.
  // Flag: with per-tensor scales, FP8 tensor cores may keep their sums at reduced precision for the whole
  // product, and not only for a stretch of it.
  int32_t fast_accumulation;
  int32_t tf32;  // Flag: a GPU may round float32 operands to TF32.
} ng_gemm_options;

// out = a * b^T + bias + addend, summed in FP32 and rounded once. For some shapes and scalings,
// cuBLASLt also rounds before it adds the bias, or an addend that is `out`.
//
// a is [m, k] and b is [n, k]; they are both codes, in any formats and scalings, or both of one wide dtype.
// `out` is wide, [m, n] or [..., n] with m rows. Strides express a transpose. `options` is optional.
//
// Tensor cores for the format serve operands of one scaling whose rows are contiguous, aligned to 16 bytes
// and a multiple of 16 bytes long, where n is a multiple of 8 and the formats are not both E5M2. With blocks,
// Blackwell needs n to be a multiple of 16, and Hopper m to be one of 8; Hopper also copies the scales of
// 1x128 blocks unless their strides are (1, rows). Other codes are widened, which is exact unless their
// blocks' scales are float32 and not powers of two.
ng_status ng_gemm(const ng_operand* a, const ng_operand* b, const ng_gemm_options* options,
                  const DLTensor* out, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_GEMM_H_

// Matrix products, in high precision or FP8.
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
  // Flag: FP8 tensor cores may keep their sums at reduced precision for the whole product, and not only for a
  // stretch of it.
  int32_t fast_accumulation;
  int32_t tf32;  // Flag: a GPU may round float32 operands to TF32.
} ng_gemm_options;

// out = a * b^T + bias + addend, summed in FP32 and rounded once.
//
// a is [m, k] and b is [n, k]; they are both FP8, in any formats, or both of one wide dtype. `out` is wide,
// [m, n] or [..., n] with m rows. Strides express a transpose. `options` is optional.
//
// FP8 tensor cores serve operands whose rows are contiguous and aligned to 16 bytes, where k is a multiple of
// 16, n a multiple of 8, and at least one format is E4M3. Other FP8 operands are widened, which is exact.
ng_status ng_gemm(const ng_operand* a, const ng_operand* b, const ng_gemm_options* options,
                  const DLTensor* out, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_GEMM_H_

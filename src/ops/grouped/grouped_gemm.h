// A product for each group, in one launch, summed in FP32 and rounded once.
//
//   y  = x w^T    grouped_gemm(x.rowwise(), w.rowwise(), y)
//   dx = dy w     grouped_gemm(dy.rowwise(), w.columnwise(), dx)
//   dw = dy^T x   grouped_gemm_over_rows(dy.columnwise(), x.columnwise(), dw)
//
// The operands are both quantized, with one scaling, or of one high-precision type. Results repeat bit for
// bit. `op` is the name for messages.
#pragma once

#include "ops/grouped/grouped_tensor.h"

namespace ng::ops {

struct GroupedGemmOptions {
  PerGroup bias;                   // grouped_gemm(): [n] each. It is first rounded to the type of out.
  bool accumulate = false;         // grouped_gemm_over_rows(): add to out. A 16-bit one may round twice.
  bool fast_accumulation = false;  // As in GemmOptions.
};

// out[rows of g] = a[rows of g] * b_g^T + bias_g. `a` is rowwise, `b` has even groups, and out is [..., n]
// with a's rows. Rows that belong to no group become zero.
void grouped_gemm(Program& program, std::string_view op, const GroupedOperand& a, const GroupedOperand& b,
                  const Tensor& out, const GroupedGemmOptions& options = {});

// out_g = a_g * b_g^T, summed over the rows of g. Both are columnwise, with the same groups. An empty group's
// product is zero, and one whose part of `out` is absent is skipped.
void grouped_gemm_over_rows(Program& program, std::string_view op, const GroupedOperand& a,
                            const GroupedOperand& b, const PerGroup& out,
                            const GroupedGemmOptions& options = {});

}  // namespace ng::ops

#pragma once

#include "ops/grouped/grouped_gemm_params.h"
#include "runtime/program.h"

namespace ng::ops {

// A product whose operands are FP8, with FP32 scales, or of one wide type. m and n are not zero, each operand
// is contiguous along its lines or across them, and out's rows are contiguous.
struct GroupedProblem {
  Arguments<GroupedGemmParams> args;
  Arguments<MatrixList> list;
  int64_t row_tiles = 0;     // The most that all groups' results can have.
  int64_t length = 0;        // The most that a sum can have.
  bool aligned = false;      // The operands' runs start on vectors.
  bool aligned_out = false;  // Out's rows are whole vectors.
  bool scaled = false;       // The operands have blocks.
  bool has_bias = false;
  bool fast_accumulation = false;

  bool is_listed() const { return args->b.listed || args->out_listed; }
  // The kernels' last template argument, and their last parameter.
  const char* list_type() const { return is_listed() ? "ng::MatrixList" : "ng::none"; }
  ArgumentBytes list_argument() const { return is_listed() ? ArgumentBytes(list) : Arguments<none>(); }
};

void grouped_gemm_cpu(Program& program, const GroupedProblem& problem);
void grouped_gemm_cuda(Program& program, const GroupedProblem& problem);

}  // namespace ng::ops

#pragma once

#include "ops/grouped/grouped_gemm_params.h"
#include "ops/grouped/grouped_gemm_sm90_params.h"
#include "ops/quantize/operand.h"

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
  grouped::Overlap overlap = grouped::Overlap::kNone;

  // Of an operand with FP32 scales for its blocks.
  void bind_scales(GroupedSide& side, const Operand& operand);
  // `out` is the whole result, or one group's. Its rows are contiguous.
  void describe_out(const Tensor& out);

  bool is_listed() const { return args->b.listed || args->out_listed; }
  // The kernels' last template argument, and their last parameter.
  const char* list_type() const { return is_listed() ? "ng::MatrixList" : "ng::none"; }
  ArgumentBytes list_argument() const { return is_listed() ? ArgumentBytes(list) : Arguments<none>(); }
};

bool suits_hopper(const Target& target, const GroupedProblem& problem);
// The name of its ng::grouped::Config.
std::string hopper_config(const GroupedProblem& problem, bool paired = false);
// Launches a kernel that calls take_roles(). Its parameters are HopperParams, the problem's, and `further`.
void launch_on_hopper(Program& program, const GroupedProblem& problem, const char* file, std::string kernel,
                      std::vector<ArgumentBytes> further);

void grouped_gemm_cpu(Program& program, const GroupedProblem& problem);
void grouped_gemm_cuda(Program& program, const GroupedProblem& problem);

}  // namespace ng::ops

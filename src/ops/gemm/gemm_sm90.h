// Dense products on the grouped product's Hopper kernel, as one group.
#pragma once

#include <optional>

#include "ops/gemm/gemm.h"
#include "ops/grouped/grouped_gemm_backends.h"

namespace ng::ops {

// The problem, with `out` not yet bound, if the kernel takes the operands as they lie and at least
// `least_use` of its work would be of use. The rest goes to partial tiles and to the last wave.
std::optional<GroupedProblem> as_hopper_problem(Program& program, const Operand& a, const Operand& b,
                                                const Tensor& out, const GemmOptions& options,
                                                double least_use);

// Plans the product and returns true, where that kernel is faster than cuBLASLt's.
bool gemm_on_hopper(Program& program, const Operand& a, const Operand& b, const Tensor& out,
                    const GemmOptions& options);

}  // namespace ng::ops

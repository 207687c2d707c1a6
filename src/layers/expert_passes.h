// The passes around experts that are no block. GroupedLinear itself is a block of one linear stage.
#pragma once

#include <vector>

#include "layers/linear.h"

namespace ng::layers {

// Makes each group of rows as long as `to` says, which adds up to `rows`: see ops::regroup.
void plan_regroup(Pass& pass, const Tensor& x, const RowCounts& from, const RowCounts& to, int64_t rows);

// A dense linear stage for each expert, for the recipes that grouped products cannot serve: those with a
// quantizer that is written in Python, or with operands of different kinds.
void plan_expert_loop(Pass& pass, const Precision& precision, const Tensor& x,
                      const std::vector<LinearOptions>& experts, const std::vector<int64_t>& row_counts);

}  // namespace ng::layers

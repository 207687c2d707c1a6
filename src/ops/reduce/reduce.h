// The second step of a reduction over rows, such as a bias gradient.
#pragma once

#include "runtime/program.h"

namespace ng::ops {

// sums[j] = the sum over i of partials[i, j], in a fixed order. `partials` has the accumulator type of
// `sums`, and may have no rows.
void sum_partials(Program& program, const Tensor& partials, const Tensor& sums);

}  // namespace ng::ops

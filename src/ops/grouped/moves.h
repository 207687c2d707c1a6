// Copies that serve all groups in one launch. They move bits, so they take any type.
#pragma once

#include <span>

#include "ops/grouped/groups.h"

namespace ng::ops {

// Copies each group of `x` to the same group of `out`, whose rows are contiguous. A group that grows is
// filled up with zeros, and one that shrinks loses its last rows. Rows that belong to no group are not
// written.
void regroup(Program& program, const Tensor& x, const Groups& from, const Tensor& out, const Groups& to);

// out[g] = parts[g], for up to kMostListed matrices of one shape and the same strides.
void stack(Program& program, std::span<const Tensor> parts, const Tensor& out);

}  // namespace ng::ops

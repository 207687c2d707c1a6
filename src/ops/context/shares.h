// Puts the balanced shares of neighbouring ranks in order, and takes them apart again.
#pragma once

#include "runtime/program.h"

namespace ng::ops {

// How sequences lie in the joined tensor, which is one of `ranks` shares in its turn.
struct JoinedLayout {
  int64_t ranks = 1;
  Tensor starts;  // INT32 [sequences + 1] over all ranks, if they are packed.
};

// From [shares, batch, length, heads, head size] to a new [batch, shares * length, heads, head size]. A
// packed sequence that does not divide into chunks becomes NaN.
Tensor join_shares(Program& program, const Tensor& shares, const JoinedLayout& layout);
// The reverse, into `count` shares.
Tensor split_shares(Program& program, const Tensor& joined, int64_t count, const JoinedLayout& layout);

}  // namespace ng::ops

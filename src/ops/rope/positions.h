// The position of each token in its sequence, which chooses its row of RoPE's angles.
#pragma once

#include <string_view>

#include "ops/rope/rope_params.h"
#include "runtime/program.h"

namespace ng::ops {

// By default, a token's position is its index along the length axis. The tensors are optional, int32 or
// int64, and are read on the device. A position that the angles lack, or offsets that make no sense, throw on
// the CPU before anything is written. A GPU is not waited for, so there the rotated channels become NaN.
struct Positions {
  Tensor starts;  // [sequences]: added to the positions of each sequence.
  // [sequences + 1], if sequences are packed: the token at which each begins, and then the end of the last,
  // with any padding between them counted. The batch must be 1. Tokens past the last offset are padding.
  Tensor offsets;
  // [sequences + 1], for packed sequences or a batch: the running total of their lengths without padding.
  // Padding is not rotated, and needs no angles.
  Tensor cu_lengths;
  // Each sequence is cut into 2 * cp_size chunks, of which the input holds number cp_rank and its mirror
  // image. `offsets` and `cu_lengths` count the tokens of all ranks.
  int64_t cp_size = 1;
  int64_t cp_rank = 0;
};

// Whether the positions are other than 0 to length - 1.
inline bool are_shifted(const Positions& positions) {
  return positions.starts || positions.offsets || positions.cu_lengths || positions.cp_size != 1;
}

// Fills in args->positions, after planning a table of them if it takes one. `tokens` is [length, batch] or
// [batch, length], and there are angles for `limit` positions.
void bind_positions(Program& program, std::string_view op, const Positions& positions, const Dims& tokens,
                    bool sequence_first, int64_t limit, Arguments<RopeParams>& args);

}  // namespace ng::ops

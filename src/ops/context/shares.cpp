#include "ops/context/shares.h"

#include <algorithm>
#include <cstring>

#include "ops/context/jobs.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

void move_rows_cpu(const MoveRowsParams& p) {
  cpu::parallel_rows(p.all_rows(), p.row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const SharedRow shared = p.shared_row(row);
      if (shared.index < 0 && !p.joins) continue;
      uint8_t* joined = p.joined + row * p.row_bytes;
      uint8_t* share = p.shares + std::max<int64_t>(shared.index, 0) * p.row_bytes;
      uint8_t* written = p.joins ? joined : share;
      if (shared.is_sound) {
        std::memcpy(written, p.joins ? share : joined, p.row_bytes);
      } else {
        std::memset(written, 0xFF, p.row_bytes);
      }
    }
  });
}

void move_rows(Program& program, const Tensor& shares, const Tensor& joined, bool joins,
               const JoinedLayout& layout) {
  if (shares.numel() == 0) return;
  Arguments<MoveRowsParams> args;
  *args = {.joins = joins,
           .count = shares.size(0),
           .batch = shares.size(1),
           .rows = shares.size(2),
           .row_bytes = shares.size(3) * shares.size(4) * size_of(shares.dtype),
           .ranks = layout.ranks};
  args.bind(args->shares, shares);
  args.bind(args->joined, joined);
  bind_offsets(program, args, args->offsets, layout.starts);
  if (!program.target().cuda) return program.call(args, move_rows_cpu);
  const int64_t run = args->row_bytes % kVectorBytes == 0 ? kVectorBytes : 1;
  program.launch({kContextKernels, format("ng::move_shared_rows<{}>", run),
                  ceil_div(args->all_rows(), kContextThreads / kRowLanes), kContextThreads},
                 {args});
}

}  // namespace

Tensor join_shares(Program& program, const Tensor& shares, const JoinedLayout& layout) {
  const Dims& shape = shares.shape;
  Tensor joined = program.temporary(shares.dtype, {shape[1], shape[0] * shape[2], shape[3], shape[4]});
  move_rows(program, dense(program, shares), joined, true, layout);
  return joined;
}

Tensor split_shares(Program& program, const Tensor& joined, int64_t count, const JoinedLayout& layout) {
  const Dims& shape = joined.shape;
  Tensor shares = program.temporary(joined.dtype, {count, shape[0], shape[1] / count, shape[2], shape[3]});
  move_rows(program, shares, dense(program, joined), false, layout);
  return shares;
}

}  // namespace ng::ops

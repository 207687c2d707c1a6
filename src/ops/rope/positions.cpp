#include "ops/rope/positions.h"

#include <algorithm>
#include <limits>
#include <string>

#include "core/checks.h"
#include "ops/conv/offsets.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

constexpr int64_t kLargestInt = std::numeric_limits<int32_t>::max();

void check_integers(std::string_view op, const char* name, const Tensor& tensor, int64_t count) {
  Check(op, name, tensor).shape({count}).integer();
}

// Returns the number of sequences.
int64_t check(std::string_view op, const Positions& positions, int64_t batch, int64_t length, int64_t limit) {
  const auto& [starts, offsets, cu_lengths, cp_size, cp_rank] = positions;
  require(cp_size >= 1 && cp_size <= kLargestInt, "{}: cp_size is {}. Pass the number of ranks, 1 or more.",
          op, cp_size);
  require(cp_rank >= 0 && cp_rank < cp_size, "{}: cp_rank is {}. Pass a rank from 0 to {}.", op, cp_rank,
          cp_size - 1);
  if (offsets) {
    check_offsets(op, offsets);
    require(batch == 1, "{}: cu_seqlens is given, but the batch is {}. Pack all the tokens along one axis.",
            op, batch);
  } else {
    require(cp_size == 1 || length % 2 == 0,
            "{}: cp_size is {}, but this rank has {} tokens of each sequence. Give it two equal chunks.", op,
            cp_size, length);
    const int64_t needed = cp_size == 1 ? length : (2 * cp_size - cp_rank) * (length / 2);
    require(
        cu_lengths || limit >= needed,
        "{}: the rotary embedding has {} positions, but the sequence has {}. Make angles for a longer one.",
        op, limit, needed);
  }
  const int64_t sequences = offsets ? offsets.numel() - 1 : batch;
  check_integers(op, "start_positions", starts, sequences);
  check_integers(op, "the running total of the lengths", cu_lengths, sequences + 1);
  return sequences;
}

void check_sequence(std::string_view op, const PositionParams& p, int64_t i) {
  switch (p.fault(i)) {
    case SequenceFault::kOffsets:
      fail(Fault::kInvalidArgument,
           "{}: by cu_seqlens, sequence {} runs from {} to {}. Pass offsets that rise from 0 to at most {}.",
           op, i, p.offsets[i], p.offsets[i + 1], p.tokens * p.cp_size);
    case SequenceFault::kChunks:
      fail(Fault::kInvalidArgument,
           "{}: by cu_seqlens, sequence {} has {} tokens, and cp_size is {}. Pad it to a multiple of {}.", op,
           i, p.room(i), p.cp_size, 2 * p.cp_size);
    case SequenceFault::kLength:
      fail(Fault::kInvalidArgument,
           "{}: sequence {} has a length of {}, and room for {} tokens. Pass lengths that fit.", op, i,
           p.length(i), p.room(i));
    case SequenceFault::kNone:
      break;
  }
}

void list_positions_cpu(std::string_view op, const PositionParams& p) {
  for (int64_t i = 0; i < p.sequences; ++i) check_sequence(op, p, i);
  cpu::parallel_rows(p.tokens, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) p.table[row] = p.position(p.place(static_cast<int>(row)));
  });
  const int64_t row = std::find(p.table, p.table + p.tokens, kNoPosition) - p.table;
  if (row == p.tokens) return;
  const TokenPlace token = p.place(static_cast<int>(row));
  fail(Fault::kInvalidArgument,
       "{}: the rotary embedding has {} positions, but sequence {} starts at position {} and has a token at "
       "index {}. Make angles for a longer one, and start it at 0 or later.",
       op, p.limit, token.sequence, p.start(token.sequence), token.index);
}

}  // namespace

void bind_positions(Program& program, std::string_view op, const Positions& positions, const Dims& tokens,
                    bool sequence_first, int64_t limit, Arguments<RopeParams>& args) {
  const int64_t batch = tokens[sequence_first ? 1 : 0];
  const int64_t length = tokens[sequence_first ? 0 : 1];
  const int64_t sequences = check(op, positions, batch, length, limit);
  TokenPositions& result = args->positions;
  result.grid = TokenGrid::of(batch, length, sequence_first);
  result.limit = static_cast<int>(std::min(limit, kLargestInt));
  if (!are_shifted(positions)) return;

  // A step of decoding is short, so it should not pay for a launch. The CPU's table is also its check.
  const bool on_gpu = program.target().cuda;
  if (on_gpu && !positions.offsets && !positions.cu_lengths && positions.cp_size == 1 &&
      positions.starts.dtype == DType::kInt32 && positions.starts.is_contiguous()) {
    return args.bind(result.starts, positions.starts);
  }

  Arguments<PositionParams> list;
  *list = {.grid = result.grid,
           .sequences = sequences,
           .cp_size = positions.cp_size,
           .cp_rank = positions.cp_rank,
           .tokens = static_cast<int>(tokens.product()),
           .limit = result.limit};
  const auto bind = [&](Offsets& field, const Tensor& tensor) {
    if (tensor) bind_offsets(list, field, tensor, 0, 0);
  };
  bind(list->starts, positions.starts);
  bind(list->offsets, positions.offsets);
  bind(list->cu_lengths, positions.cu_lengths);
  const Tensor table = program.temporary(DType::kInt32, {tokens.product()});
  list.bind(list->table, table);
  args.bind(result.starts, table);
  result.grid = TokenGrid::of(tokens.product(), 1, false);
  result.is_table = true;
  if (on_gpu) {
    program.launch({"ops/rope/positions.cu", "ng::list_positions", ceil_div(list->tokens, kPositionThreads),
                    kPositionThreads},
                   {list});
  } else {
    program.call(list, [op = std::string(op)](const PositionParams& p) { list_positions_cpu(op, p); });
  }
}

}  // namespace ng::ops

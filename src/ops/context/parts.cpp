#include "ops/context/parts.h"

#include <algorithm>

#include "ops/attention/spans.h"
#include "ops/context/jobs.h"

namespace ng::ops {
namespace {

bool is_packed(const Attention& problem) { return static_cast<bool>(problem.query_extents.starts); }

bool has_masks(const Attention& problem) {
  return problem.query_extents.padding || problem.key_extents.padding;
}

SequenceSize full(const Tensor& share, int64_t ranks) {
  return {share.size(1) * ranks, share.size(1) * ranks};
}

// The window from the corner of a part that has been cut to size. Neither bound is then negative, so cuDNN,
// which has no shifted diagonal, serves it.
Window from_corner(const Window& window, const PartPlace& at) {
  const int64_t shift = at.query_position - at.key_position;
  const auto bound = [](int64_t given, int64_t moved, int64_t rows) {
    return given < 0 || moved >= rows - 1 ? -1 : moved;
  };
  return {bound(window.left, window.left - shift, at.queries.count()),
          bound(window.right, window.right + shift, at.keys.count())};
}

// Whether whole chunks lie on the wrong side of each other, however long they are.
bool never_meet(const Meeting& meeting) {
  const auto number = [](const Chunks& chunks) {
    return SequenceShare{chunks.ranks, chunks.rank, 1}.origin(chunks.first);
  };
  if (meeting.keys.count != 1) return false;
  const int64_t ahead = number(meeting.keys) - number(meeting.queries);
  return (meeting.right == 0 && ahead > 0) || (meeting.left == 0 && ahead < 0);
}

bool has_diagonal(const Attention& problem) { return problem.window.is_bounded() || problem.alibi; }

// Both go together where a gap in their positions does not matter. Under a causal mask, all the queries that
// see any keys of another rank see the same ones.
bool takes_both_chunks(const Attention& problem, bool is_gathered) {
  if (is_gathered) return !has_diagonal(problem);
  if (problem.alibi || problem.bias || problem.hidden) return false;
  return problem.window.left < 0 && problem.window.right <= 0;
}

AttentionPart part_for(const Attention& problem, const Meeting& meeting, bool is_gathered) {
  const auto& [queries, keys, left, right] = meeting;
  const PartPlace at = meeting.place(full(problem.query, queries.ranks), full(problem.key, queries.ranks));
  const bool is_own = !is_gathered && keys.rank == queries.rank && keys.first == queries.first;
  AttentionPart part{meeting, at.queries,           at.keys, at.key_position, {left, right},
                     false,   is_own || is_gathered};
  if (is_packed(problem)) {
    part.queries = {0, problem.query.size(1)};
    part.keys = {0, problem.key.size(1) * queries.ranks / keys.ranks};
  }
  if (is_own || !has_diagonal(problem)) return part;
  if (queries.count == 2) {
    part.window = {};
  } else if (is_gathered && right == 0 && !has_masks(problem)) {
    part.window.bottom_right = true;
  } else if (is_packed(problem) || problem.alibi || has_masks(problem)) {
    part.is_shifted = true;
  } else {
    part.window = from_corner(part.window, at);
  }
  return part;
}

// What a padding mask of the whole sequences, which may be absent, says of these rows of a share.
Tensor mask_of_rows(Program& program, const Tensor& whole, const Chunks& chunks, RowRange rows) {
  if (!whole) return whole;
  const SequenceShare share = chunks.share(whole.cols());
  const auto run = [&](RowRange some) { return whole.slice(1, share.position(some.first), some.count()); };
  const RowRange early = rows.within(0, share.chunk);
  const RowRange late = rows.within(share.chunk, rows.end);
  if (early.count() == 0 || late.count() == 0 || chunks.ranks == 1) return run(rows);
  Tensor both = program.temporary(whole.dtype, {whole.size(0), rows.count()});
  copy(program, run(early), both.slice(1, 0, early.count()));
  copy(program, run(late), both.slice(1, early.count(), late.count()));
  return both;
}

// As place_on_device(), where masks say which rows are real.
Tensor place_by_masks(Program& program, const Attention& problem, const AttentionPart& part,
                      bool finds_skipped, Attention& placed) {
  const Chunks& queries = part.meeting.queries;
  placed.query_extents = {.padding =
                              mask_of_rows(program, problem.query_extents.padding, queries, part.queries)};
  placed.key_extents = {.padding =
                            mask_of_rows(program, problem.key_extents.padding, part.meeting.keys, part.keys)};
  if (!finds_skipped && !part.is_shifted) return {};
  AttentionPass pass{placed};
  find_spans(program, pass);
  const int64_t batch = placed.query.size(0);
  const int64_t query_position =
      queries.share(full(problem.query, queries.ranks).room).position(part.queries.first);
  Arguments<PlacePaddedPartJob> job;
  *job = {.count = batch * part.queries.count(),
          .lead = part.is_shifted ? query_position - part.key_position : 0,
          .left = part.window.left,
          .right = part.window.right};
  bind_side(job, job->queries, pass, SideOf::kQueries);
  bind_side(job, job->keys, pass, SideOf::kKeys);
  if (part.is_shifted) placed.diagonal_shifts = program.temporary(DType::kInt32, {batch});
  job.bind(job->shifts, placed.diagonal_shifts);
  Tensor skipped = finds_skipped ? program.temporary(DType::kUInt8, {batch, part.queries.count()}) : Tensor{};
  job.bind(job->skipped, skipped);
  run_job(program, "PlacePaddedPartJob", job);
  return skipped;
}

// Fills in the extents and the shifts of `placed`, and returns the flags of its skipped queries.
Tensor place_on_device(Program& program, const Attention& problem, const AttentionPart& part,
                       bool finds_skipped, Attention& placed) {
  if (has_masks(problem)) return place_by_masks(program, problem, part, finds_skipped, placed);
  const bool has_extents = problem.query_extents || problem.key_extents;
  if (!has_extents && !part.is_shifted) return {};
  const int64_t sequences = problem.sequences();
  const int64_t ranks = part.meeting.queries.ranks;
  Arguments<PlacePartJob> job;
  *job = {.meeting = part.meeting,
          .sequences = sequences,
          .batch = problem.query.size(0),
          .rows = part.queries.count()};
  const auto describe = [&](PlacedSide& side, const Extents& whole, const Tensor& share,
                            const Chunks& chunks) {
    ensure(!whole.lengths, "ranks share sequences that offsets or masks describe");
    side.room = full(share, ranks).room;
    job.bind(side.cumulative, dense(program, whole.cumulative));
    bind_offsets(program, job, side.offsets, whole.starts);
    if (!has_extents) return Extents{};
    Extents own{.lengths = program.temporary(DType::kInt32, {sequences})};
    if (whole.starts) {
      own.starts = program.temporary(DType::kInt32, {sequences + 1});
      own.longest = ceil_div(whole.longest * chunks.count, 2 * chunks.ranks);
    }
    job.bind(side.lengths, own.lengths);
    job.bind(side.starts, own.starts);
    return own;
  };
  placed.query_extents = describe(job->queries, problem.query_extents, problem.query, part.meeting.queries);
  placed.key_extents = describe(job->keys, problem.key_extents, problem.key, part.meeting.keys);
  if (part.is_shifted) placed.diagonal_shifts = program.temporary(DType::kInt32, {sequences});
  job.bind(job->shifts, placed.diagonal_shifts);
  Tensor skipped;
  if (finds_skipped && has_extents) skipped = program.temporary(DType::kUInt8, {job->batch, job->rows});
  job.bind(job->skipped, skipped);
  job->count = std::max(sequences, skipped ? skipped.numel() : 0);
  run_job(program, "PlacePartJob", job);
  return skipped;
}

}  // namespace

Tensor AttentionPart::of_scores(Tensor scores) const {
  if (scores && scores.size(2) != 1) scores = scores.slice(2, queries.first, queries.count());
  if (scores && scores.size(3) != 1) scores = scores.slice(3, key_position, keys.count());
  return scores;
}

std::vector<AttentionPart> parts_between(const Attention& problem, int64_t ranks, int64_t rank,
                                         int64_t source) {
  const Window window{std::min(problem.window.left, kMostRoom), std::min(problem.window.right, kMostRoom)};
  const bool is_gathered = source == kAllRanks;
  const int64_t count = takes_both_chunks(problem, is_gathered) ? 2 : 1;
  std::vector<AttentionPart> parts;
  for (int64_t down = 0; down < 2; down += count) {
    for (int64_t across = 0; across < (is_gathered ? 1 : 2); across += count) {
      const Chunks keys = is_gathered ? Chunks{1, 0, 0, 2} : Chunks{ranks, source, across, count};
      const Meeting meeting{{ranks, rank, down, count}, keys, window.left, window.right};
      const AttentionPart part = part_for(problem, meeting, is_gathered);
      const bool is_empty = part.queries.count() == 0 || part.keys.count() == 0;
      if (!is_empty && !never_meet(meeting)) parts.push_back(part);
    }
  }
  return parts;
}

RowRange keys_of(const std::vector<AttentionPart>& parts) {
  RowRange all = parts.empty() ? RowRange{0, 0} : parts.front().keys;
  for (const AttentionPart& part : parts)
    all = {std::min(all.first, part.keys.first), std::max(all.end, part.keys.end)};
  return all;
}

PlacedPart place_part(Program& program, const Attention& problem, const AttentionPart& part,
                      const Tensor& key, const Tensor& value, RowRange held, bool finds_skipped) {
  Attention placed = problem;
  placed.query = part.of_queries(problem.query);
  placed.key = part.of_keys(key, held);
  placed.value = part.of_keys(value, held);
  placed.window = part.window;
  placed.bias = part.of_scores(problem.bias);
  placed.hidden = part.of_scores(problem.hidden);
  if (problem.dropout != 0) {
    const auto& [queries, keys, left, right] = part.meeting;
    placed.random_state =
        fork_random_state(program, problem.random_state, 4 * keys.rank + 2 * keys.first + queries.first);
  }
  Tensor skipped = place_on_device(program, problem, part, finds_skipped, placed);
  return {std::move(placed), std::move(skipped)};
}

Attention with_own_extents(Program& program, const Attention& problem, int64_t ranks, int64_t rank) {
  const Chunks both{ranks, rank, 0, 2};
  Attention own = problem;
  own.bias = own.hidden = {};
  const AttentionPart all{{both, both, -1, -1}, {0, problem.query.size(1)}, {0, problem.key.size(1)}};
  place_on_device(program, problem, all, false, own);
  return own;
}

Tensor fork_random_state(Program& program, const Tensor& state, int64_t branch) {
  Tensor forked = program.temporary(state.dtype, state.shape);
  Arguments<ForkRandomStateJob> job;
  *job = {.count = 1, .branch = static_cast<uint64_t>(branch)};
  job.bind(job->state, state);
  job.bind(job->forked, forked);
  run_job(program, "ForkRandomStateJob", job);
  return forked;
}

}  // namespace ng::ops

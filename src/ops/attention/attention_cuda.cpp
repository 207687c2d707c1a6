// Lays out the grids of the tiled CUDA kernels, and launches them.
#include <algorithm>
#include <limits>

#include "ops/attention/attention_backends.h"
#include "ops/attention/attention_tiling.h"

namespace ng::ops {
namespace {

using namespace tiled;

constexpr int64_t kIntMax = std::numeric_limits<int>::max();
constexpr int64_t kSectionBytes = int64_t{16} << 20;  // Stays in most L2 caches.
constexpr int64_t kMostDecodedQueries = 128;          // With more to a sequence, keys are not split unasked.
constexpr int64_t kMostBalancedSequences = 1024;      // Each block reads all their lengths.
constexpr int64_t kLeastPartKeys = 64;
constexpr int64_t kMostPartials = int64_t{32} << 20;  // Floats of workspace, unless splits are asked for.

int narrow(int64_t count) {
  require(count <= kIntMax, "attention: a launch would take {} blocks, and the most is {}. Split the batch.",
          count, kIntMax);
  return static_cast<int>(count);
}

// The length that tiles and their order are chosen for. Large tiles cost short sequences little, so it is the
// longest where that is known.
int64_t expected_length(const AttentionParams& p, const Side& side, const Extents& extents) {
  if (extents.longest > 0) return std::min(extents.longest, side.rows);
  return side.packed ? ceil_div(side.rows, p.sequences) : side.rows;
}

// Kernels count a tile's rows in 32 bits.
int64_t fold_of(const AttentionParams& p) { return p.queries.rows * p.group < kIntMax / 2 ? p.group : 1; }

// The blocks of one kernel, whose rows are queries, or keys if it is `transposed`.
class Grid {
 public:
  Grid(const AttentionPass& pass, const AttentionParams& p, const AttentionTiling& tiling, bool transposed,
       int64_t slices)
      : pass_(pass), p_(p), tiling_(tiling) {
    const Side& side = transposed ? p.keys : p.queries;
    const int64_t fold = transposed ? 1 : fold_of(p);
    const int64_t heads = transposed ? p.key_heads : p.query_heads / fold;
    const int64_t rows = tiling.shape.rows();
    schedule->fold = Divisor::of(fold);
    schedule->heads = narrow(heads);
    schedule->lanes = narrow(side.packed ? heads : p.sequences * heads);
    schedule->slots =
        narrow(side.packed ? side.rows * fold / rows + p.sequences : ceil_div(side.rows * fold, rows));
    schedule->slices = narrow(std::max<int64_t>(slices, 1));
    schedule->splits = 1;
    schedule->page_size = Divisor::of(p.page_size);

    const int64_t queries = expected_length(p, p.queries, pass.query_extents);
    const int64_t keys = expected_length(p, p.keys, pass.key_extents);
    const int64_t streamed =
        (transposed ? queries * p.group : keys) * (p.key_size + p.value_size) * size_of(tiling.dtype);
    // With one tile to a sequence nothing is read twice, and neighbouring heads are neighbours in memory.
    const bool one_tile = (transposed ? keys : queries * fold) <= rows;
    const int64_t section = one_tile || streamed == 0 ? schedule->lanes : kSectionBytes / streamed;
    schedule->section = narrow(std::clamp<int64_t>(section, 1, schedule->lanes));
  }

  int64_t blocks() const { return narrow(int64_t{schedule->lanes} * schedule->slots * schedule->slices); }

  // For forward: gives each tile's keys to as many blocks as the pass asks for, or as keep the device busy.
  // Returns whether any tile may have more than one.
  bool split(Program& program) {
    const int64_t rows = std::min<int64_t>(tiling_.shape.rows(), p_.queries.rows * schedule->fold.value);
    const int64_t keys = std::min(p_.keys.rows, p_.left + p_.right + p_.queries.rows);
    schedule->partial_rows = narrow(rows);
    schedule->partial_width = narrow(kTotalsWidth + round_up(std::max<int64_t>(p_.value_size, 1), 4));
    if (pass_.splits != 0) {
      split_evenly(std::min(pass_.splits, ceil_div(keys, tiling_.shape.columns)));
    } else if (pass_.query.size(0) * p_.queries.rows <= kMostDecodedQueries * p_.sequences) {
      choose_parts(keys);
    }
    if (schedule->splits == 1 && schedule->shares == 0) return false;
    schedule->section = schedule->lanes;
    const Dims shape{schedule->slots, schedule->lanes, rows, schedule->partial_width};
    schedule.bind(schedule->partials, program.temporary(DType::kFloat32, shape));
    const Dims parts{pass_.query.size(0), p_.query_heads, p_.queries.rows, sizeof(Parts)};
    schedule.bind(schedule->parts, program.temporary(DType::kUInt8, parts));
    return true;
  }

  Arguments<Schedule> schedule;

 private:
  void split_evenly(int64_t parts) {
    schedule->splits = narrow(std::max<int64_t>(parts, 1));
    schedule->slots = narrow(int64_t{schedule->slots} * schedule->splits);
  }

  // No tile sees more than `keys`.
  void choose_parts(int64_t keys) {
    // A part's keys should outweigh the sums that it writes.
    const int64_t least_keys = std::max(kLeastPartKeys, int64_t{4} * schedule->partial_rows);
    // One wave of blocks that all end together is best. Failing that, the last of many matters little.
    const int64_t resident = tiling_.resident_blocks;
    const int64_t room = 2 * blocks() <= resident ? resident : blocks() + 2 * resident;
    const int64_t partials = room / schedule->slices * schedule->partial_rows * schedule->partial_width;
    if (keys <= 2 * least_keys || partials > kMostPartials) return;
    if (!pass_.key_extents || p_.sequences > kMostBalancedSequences) {
      return split_evenly(std::min(room / blocks(), keys / least_keys));
    }
    // Rounding up gives each tile at most one part more than its share.
    const int64_t tiles = int64_t{schedule->slots} * (schedule->lanes / schedule->heads);
    const int64_t spare = room / schedule->heads / schedule->slices - tiles;
    schedule->shares = narrow(std::clamp<int64_t>(spare, 1, tiles * ceil_div(keys, least_keys)));
    schedule->least_keys = narrow(least_keys);
    schedule->slots = narrow(tiles + schedule->shares);
    schedule->lanes = schedule->heads;
  }

  const AttentionPass& pass_;
  const AttentionParams& p_;
  const AttentionTiling& tiling_;
};

void forward(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  const AttentionParams& p = *args;
  if (p.queries.rows == 0 || p.query_heads == 0) return;
  const int64_t rows = expected_length(p, p.queries, pass.query_extents) * fold_of(p);
  AttentionTiling tiling = forward_tiling(program.target(), pass, rows);
  Grid grid(pass, p, tiling, false, ceil_div(p.value_size, tiling.shape.value_width));
  const bool splits = grid.split(program);
  if (splits) tiling.features |= kSplit;

  program.launch({"ops/attention/attention.cu", format("ng::tiled::attention<{}>", tiling.name()),
                  grid.blocks(), tiling.shape.threads(), tiling.shared_memory},
                 {args, grid.schedule});
  if (!splits) return;
  const int64_t warps =
      narrow(pass.query.rows() * ceil_div(grid.schedule->partial_width - kTotalsWidth, kMergedColumns));
  program.launch(
      {"ops/attention/attention_merge.cu", format("ng::tiled::merge_parts<{}>", kernel_type(pass.out)),
       ceil_div(warps, kMergeThreads / 32), kMergeThreads},
      {args, grid.schedule});
}

class Backward {
 public:
  Backward(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args)
      : program_(program), pass_(pass), args_(args) {
    statistics_ =
        program.temporary(DType::kFloat32, {pass.log_sum_exp.numel(), sizeof(RowStatistics) / sizeof(float)});
    const Tensor& bias = pass.gradients.bias;
    if (!bias || (bias.size(2) != 1 && bias.size(3) != 1)) return;
    summed_by_ = bias.size(3) == 1 ? kOfQuery : kOfKey;
    const Side& side = summed_by_ == kOfQuery ? args->queries : args->keys;
    bias_sums_ =
        program.zeros(DType::kFloat32, {side.packed ? 1 : args->sequences, args->query_heads, side.rows});
  }

  void plan() {
    if (args_->sequences != 0 && args_->key_heads != 0) {
      if (args_->group != 0) add_gradients(kOfQuery);
      if (joins_key_and_value(pass_)) {
        add_gradients(kOfKey | kOfValue);
      } else {
        add_gradients(kOfKey);
        add_gradients(kOfValue);
      }
    }
    if (pass_.gradients.bias) add_bias_gradient();
  }

 private:
  void bind(Arguments<Schedule>& schedule) const {
    schedule.bind(schedule->statistics, statistics_);
    schedule.bind(schedule->bias_sums, bias_sums_);
  }

  void add_gradients(uint32_t gradients) {
    const AttentionParams& p = *args_;
    AttentionTiling tiling = backward_tiling(program_.target(), pass_, gradients);
    if ((gradients & summed_by_) != 0) tiling.features |= kBiasSums;
    const int64_t key_slices = gradients != kOfValue ? ceil_div(p.key_size, tiling.shape.key_width) : 0;
    const int64_t value_slices =
        (gradients & kOfValue) != 0 ? ceil_div(p.value_size, tiling.shape.value_width) : 0;
    Grid grid(pass_, p, tiling, gradients != kOfQuery, std::max(key_slices, value_slices));
    bind(grid.schedule);
    program_.launch({"ops/attention/attention_backward.cu",
                     format("ng::tiled::attention_backward<{}, {}>", tiling.name(), gradients), grid.blocks(),
                     tiling.shape.threads(), tiling.shared_memory},
                    {args_, grid.schedule});
  }

  void add_bias_gradient() {
    const char* file = "ops/attention/attention_bias.cu";
    const Tensor& bias = pass_.gradients.bias;
    Arguments<Schedule> schedule;
    bind(schedule);
    Arguments<BiasShape> shape;
    *shape = {narrow(bias.size(0)), narrow(bias.size(1)), narrow(bias.size(2)), narrow(bias.size(3))};
    if (bias_sums_) {
      return program_.launch({file, format("ng::tiled::add_bias_sums<{}>", kernel_type(bias)),
                              ceil_div(bias.numel(), kSumThreads / 32), kSumThreads},
                             {args_, schedule, shape});
    }
    const AttentionTiling tiling = bias_gradient_tiling(program_.target(), pass_);
    const int64_t tiles =
        ceil_div(bias.size(2), tiling.shape.rows()) * ceil_div(bias.size(3), tiling.shape.columns);
    program_.launch({file, format("ng::tiled::bias_gradient<{}>", tiling.name()),
                     bias.size(0) * bias.size(1) * tiles, tiling.shape.threads(), tiling.shared_memory},
                    {args_, schedule, shape});
  }

  Program& program_;
  const AttentionPass& pass_;
  const Arguments<AttentionParams>& args_;
  Tensor statistics_;
  // For a bias that is broadcast over queries or keys: the gradient whose kernel sums its rows, and those
  // sums.
  uint32_t summed_by_ = 0;
  Tensor bias_sums_;
};

}  // namespace

void attention_cuda(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  if (pass.is_backward()) return Backward(program, pass, args).plan();
  if (args->sequences != 0) forward(program, pass, args);
}

}  // namespace ng::ops

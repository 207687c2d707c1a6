// Attention on the CPU, one tile of scores at a time (Dao et al., FlashAttention, 2022).
//
// Tiles lie on a grid that depends only on the positions, and are added in the order of that grid. So how
// the work is cut into tasks changes no bit.
#include <cmath>
#include <utility>

#include "ops/attention/attention_backends.h"
#include "ops/attention/cpu_tiles.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/threads.h"

namespace ng::ops {
namespace {

using namespace cpu_tiles;

// A task takes this many positions: enough to repay its conversions to FP32.
constexpr int64_t kTaskLength = 4 * kTile;

// Calls visit() on the parts into which the multiples of `step` cut `range`.
template <class Visit>
void for_parts(Range range, int64_t step, Visit visit) {
  for (int64_t begin = range.begin; begin < range.end; begin = (begin / step + 1) * step) {
    visit(Range{begin, std::min((begin / step + 1) * step, range.end)});
  }
}

// Moves one sequence's rows of a side between its tensors and FP32. Holes are read as zeros.
class SideRows {
 public:
  static SideRows of_queries(const Sequence& sequence) {
    return {sequence, sequence.p.queries, sequence.queries, false};
  }
  static SideRows of_keys(const Sequence& sequence) {
    return {sequence, sequence.p.keys, sequence.keys, sequence.p.page_table != nullptr};
  }

  void load(const HeadsRef& from, int64_t head, Range range, int64_t size, Rows& rows) const {
    rows.resize(range, size);
    for (int64_t i = range.begin; i < range.end; ++i) {
      if (side_.is_hole(sequence_, first_ + i)) {
        std::fill_n(rows.row(i), size, 0.0F);
      } else {
        cpu::load(from.first.data, from.first.dtype, offset(from, head, i), size, rows.row(i));
      }
    }
  }

  void store(const HeadsRef& to, int64_t head, Range range, Rows& rows) const {
    for (int64_t i = range.begin; i < range.end; ++i) {
      if (side_.is_hole(sequence_, first_ + i)) std::fill_n(rows.row(i), rows.size(), 0.0F);
      cpu::store(to.first.data, to.first.dtype, offset(to, head, i), rows.size(), rows.row(i));
    }
  }

 private:
  SideRows(const Sequence& sequence, const Side& side, Span span, bool paged)
      : p_(sequence.p), side_(side), sequence_(sequence.index), first_(span.first), paged_(paged) {}

  int64_t offset(const HeadsRef& tensor, int64_t head, int64_t position) const {
    if (!paged_) return tensor.offset(sequence_, head, first_ + position);
    const int64_t page = p_.page_table[sequence_ * p_.pages_each + position / p_.page_size];
    return tensor.offset(clamped(page, 0, p_.pages - 1), head, position % p_.page_size);
  }

  const AttentionParams& p_;
  const Side& side_;
  int64_t sequence_;
  int64_t first_;
  bool paged_;
};

// A task's share of the scores of one key head, and its working memory.
class Sweep {
 public:
  Sweep(const Sequence& sequence, int64_t key_head, Range queries, Range keys)
      : p_(sequence.p), sequence_(sequence), key_head_(key_head), queries_(queries), keys_(keys) {
    key_rows_.load(p_.key, key_head, keys_seen_by(queries), p_.key_size, key_);
    key_rows_.load(p_.value, key_head, keys_seen_by(queries), p_.value_size, value_);
  }

  void forward() {
    for_query_tiles([&](int64_t head, Range queries) { forward_tile(head, queries); });
  }

  // Query gradients need a sweep over all keys, and key and value gradients one over all queries.
  void backward(bool for_queries, bool for_keys) {
    if (for_keys) {
      grad_key_.clear(keys_, p_.key_size);
      grad_value_.clear(keys_, p_.value_size);
    }
    for_query_tiles([&](int64_t head, Range queries) {
      if (for_queries) grad_query_.clear(queries, p_.key_size);
      for_score_gradients(head, queries, [&](const Block& block, Tile& grad) {
        if (for_queries) add_to_queries(block, p_.scale, grad, key_, grad_query_);
        if (!for_keys) return;
        add_to_keys(block, p_.scale, grad, query_, grad_key_);
        drop(block, tile_);
        add_to_keys(block, 1.0F, tile_, grad_out_, grad_value_);
      });
      if (for_queries) query_rows_.store(p_.grad_query, head, queries, grad_query_);
    });
    if (for_keys) {
      key_rows_.store(p_.grad_key, key_head_, keys_, grad_key_);
      key_rows_.store(p_.grad_value, key_head_, keys_, grad_value_);
    }
  }

  // Calls visit(block, the gradient of its scores) along a tile of queries, with the probabilities in tile_.
  template <class Visit>
  void for_score_gradients(int64_t head, Range queries, Visit visit) {
    if (keys_seen_by(queries).empty()) return;
    query_rows_.load(p_.out, head, queries, p_.value_size, out_);
    query_rows_.load(p_.grad_out, head, queries, p_.value_size, grad_out_);
    const PerQuery delta = row_dots(queries, out_, grad_out_);
    PerQuery log_sum_exp{};
    std::copy_n(p_.log_sum_exp + first_row(head, queries), queries.size(), log_sum_exp.begin());
    for_blocks(head, queries, [&](const Block& block) {
      exponentiate(block, log_sum_exp, tile_);
      dots(block, 1.0F, value_, grad_out_, grad_tile_);
      drop(block, grad_tile_);
      softmax_backward(block, delta, tile_, grad_tile_);
      visit(block, grad_tile_);
    });
  }

 private:
  Range keys_seen_by(Range queries) const { return sequence_.keys_seen_by(queries).within(keys_); }

  // In log_sum_exp.
  int64_t first_row(int64_t head, Range queries) const {
    return p_.row_of(sequence_.index, head, sequence_.queries.first + queries.begin);
  }

  template <class Visit>
  void for_query_tiles(Visit visit) {
    for (int64_t head = key_head_ * p_.group; head < (key_head_ + 1) * p_.group; ++head) {
      for_parts(queries_, kTile, [&](Range queries) { visit(head, queries); });
    }
  }

  // Visits the blocks that meet the window, with the scores in tile_ and factors_ filled in.
  template <class Visit>
  void for_blocks(int64_t head, Range queries, Visit visit) {
    query_rows_.load(p_.query, head, queries, p_.key_size, query_);
    for_parts(keys_seen_by(queries), kTile, [&](Range keys) {
      const Block block{sequence_, head, queries, keys};
      dots(block, p_.scale, key_, query_, tile_);
      finish_scores(block, tile_);
      if (has_dropout()) draw_factors(block, factors_);
      visit(block);
    });
  }

  bool has_dropout() const { return p_.random_state != nullptr; }

  void drop(const Block& block, Tile& tile) const {
    if (has_dropout()) multiply(block, factors_, tile);
  }

  void forward_tile(int64_t head, Range queries) {
    RunningSoftmax softmax;
    out_.clear(queries, p_.value_size);
    bool is_first = true;
    for_blocks(head, queries, [&](const Block& block) {
      const PerQuery decay = advance(block, softmax, tile_);
      if (!std::exchange(is_first, false)) scale_rows(queries, decay, out_);
      drop(block, tile_);
      add_to_queries(block, 1.0F, tile_, value_, out_);
    });

    const int64_t row = first_row(head, queries);
    if (p_.row_max != nullptr) std::copy_n(softmax.maximum.begin(), queries.size(), p_.row_max + row);
    PerQuery factors;
    for (int64_t i = 0; i < queries.size(); ++i) {
      float maximum = softmax.maximum[i];
      float sum = softmax.sum[i];
      float decay = 1;
      if (p_.sinks != nullptr) {
        maximum = std::max(maximum, p_.sinks[head]);
        decay = std::exp(softmax.maximum[i] - maximum);
        sum = sum * decay + std::exp(p_.sinks[head] - maximum);
      }
      factors[i] = sum == 0 ? 0 : decay / sum;
      if (p_.log_sum_exp != nullptr) p_.log_sum_exp[row + i] = maximum + std::log(sum);
    }
    scale_rows(queries, factors, out_);
    query_rows_.store(p_.out, head, queries, out_);
  }

  Tile tile_;
  Tile grad_tile_;
  Tile factors_;
  const AttentionParams& p_;
  const Sequence& sequence_;
  SideRows query_rows_ = SideRows::of_queries(sequence_);
  SideRows key_rows_ = SideRows::of_keys(sequence_);
  int64_t key_head_;
  Range queries_;
  Range keys_;
  Rows query_, key_, value_, out_;
  Rows grad_query_, grad_key_, grad_value_, grad_out_;
};

// Calls task(sequence, key head, positions) for every position of `side`, side by side.
template <class Task>
void for_tasks(const AttentionParams& p, const Side& side, Task task) {
  std::vector<std::pair<int64_t, Range>> parts;
  for (int64_t sequence = 0; sequence < p.sequences; ++sequence) {
    for_parts({0, side.span(sequence).length}, kTaskLength,
              [&](Range positions) { parts.emplace_back(sequence, positions); });
  }
  cpu::parallel_for(std::ssize(parts) * p.key_heads, [&](int64_t index) {
    const auto& [sequence, positions] = parts[index / p.key_heads];
    task(Sequence{p, sequence}, index % p.key_heads, positions);
  });
}

void forward(const AttentionParams& p) {
  for_tasks(p, p.queries, [](const Sequence& sequence, int64_t key_head, Range queries) {
    Sweep(sequence, key_head, queries, sequence.all_keys()).forward();
  });
}

// One sweep for each key head does the least work. Where that would leave most threads idle, two rounds of
// smaller sweeps compute the scores twice.
void backward(const AttentionParams& p) {
  const int64_t heads = p.sequences * p.key_heads;
  if (2 * heads > cpu::thread_count()) {
    return cpu::parallel_for(heads, [&](int64_t index) {
      const Sequence sequence{p, index / p.key_heads};
      Sweep(sequence, index % p.key_heads, sequence.all_queries(), sequence.all_keys()).backward(true, true);
    });
  }
  for_tasks(p, p.queries, [](const Sequence& sequence, int64_t key_head, Range queries) {
    Sweep(sequence, key_head, queries, sequence.all_keys()).backward(true, false);
  });
  for_tasks(p, p.keys, [](const Sequence& sequence, int64_t key_head, Range keys) {
    Sweep(sequence, key_head, sequence.all_queries(), keys).backward(false, true);
  });
}

// A task's share of the bias's gradient: a patch of one of its matrices. It computes anew every score that
// the patch is added to, so there are no partial sums in memory.
class BiasPatch {
 public:
  BiasPatch(const AttentionParams& p, const Dims& shape, int64_t index) : p_(p), shape_(shape) {
    for (int axis = 3; axis >= 0; --axis) {
      const int64_t parts = ceil_div(shape[axis], kSides.at(axis));
      const int64_t begin = index % parts * kSides.at(axis);
      part_.at(axis) = {begin, std::min(begin + kSides.at(axis), shape[axis])};
      index /= parts;
    }
    sums_.resize(part_[2].size() * part_[3].size());
  }

  static int64_t count(const Dims& shape) {
    return shape[0] * shape[1] * ceil_div(shape[2], kSides[2]) * ceil_div(shape[3], kSides[3]);
  }

  void compute() {
    const Range sequences = served(0, 0, {0, p_.sequences});
    const Range heads = served(1, 0, {0, p_.query_heads});
    for (int64_t sequence = sequences.begin; sequence < sequences.end; ++sequence) {
      for (int64_t head = heads.begin; head < heads.end; ++head) add({p_, sequence}, head);
    }
    const ScoresRef& to = p_.grad_bias;
    dispatch_float(to.dtype, [&]<class T>(T) {
      for (int64_t i = part_[2].begin; i < part_[2].end; ++i) {
        for (int64_t j = part_[3].begin; j < part_[3].end; ++j) {
          static_cast<T*>(to.data)[to.offset(part_[0].begin, part_[1].begin, i, j)] =
              from_float<T>(static_cast<float>(sum(i, j) * p_.bias_scale));
        }
      }
    });
  }

 private:
  static constexpr std::array<int64_t, 4> kSides{1, 1, kTaskLength, kTaskLength};

  // Those of `all` that the patch is added to, along an axis that is indexed from `origin`.
  Range served(int axis, int64_t origin, Range all) const {
    return shape_[axis] == 1 ? all : part_.at(axis).shifted(-origin).within(all);
  }

  double& sum(int64_t query, int64_t key) {
    const int64_t row = shape_[2] == 1 ? 0 : query - part_[2].begin;
    return sums_[row * part_[3].size() + (shape_[3] == 1 ? 0 : key - part_[3].begin)];
  }

  void add(const Sequence& sequence, int64_t head) {
    const int64_t query_origin = p_.queries.scores_origin(sequence.queries);
    const int64_t key_origin = p_.keys.scores_origin(sequence.keys);
    const Range queries = served(2, query_origin, sequence.all_queries());
    Sweep sweep(sequence, head / p_.group, queries, served(3, key_origin, sequence.all_keys()));
    for_parts(queries, kTile, [&](Range tile) {
      sweep.for_score_gradients(head, tile, [&](const Block& block, const Tile& grad) {
        for (int64_t i = 0; i < tile.size(); ++i) {
          for (int64_t j = 0; j < block.keys.size(); ++j) {
            sum(query_origin + tile.begin + i, key_origin + block.keys.begin + j) += grad[j][i];
          }
        }
      });
    });
  }

  const AttentionParams& p_;
  const Dims& shape_;
  std::array<Range, 4> part_{};
  std::vector<double> sums_;
};

}  // namespace

void attention_cpu(Program& program, const AttentionPass& pass, const Arguments<AttentionParams>& args) {
  program.call(args, pass.is_backward() ? backward : forward);
  if (!pass.gradients.bias) return;
  program.call(args, [shape = pass.bias.shape](const AttentionParams& p) {
    cpu::parallel_for(BiasPatch::count(shape), [&](int64_t index) { BiasPatch(p, shape, index).compute(); });
  });
}

}  // namespace ng::ops

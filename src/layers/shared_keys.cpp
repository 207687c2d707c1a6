#include "layers/shared_keys.h"

#include <functional>
#include <utility>

#include "layers/part_totals.h"
#include "ops/collective/collective.h"
#include "ops/context/shares.h"
#include "ops/copy/copy.h"

namespace ng::layers {
namespace {

using ops::Collective;
using Parts = std::vector<ops::AttentionPart>;

KeyRows own_keys(const ops::Attention& problem) {
  return {problem.key, problem.value, {0, problem.key.size(1)}};
}

// Keys and values, or their gradients, one after the other in a message.
struct Parcel : KeyRows {
  Tensor message;

  Parcel() = default;
  Parcel(Program& program, const ops::Attention& problem, DType dtype, RowRange rows) {
    const KeyRows like = own_keys(problem).only(rows);
    const int64_t second = round_up(like.key.numel(), kVectorBytes / size_of(dtype));
    message = program.temporary(dtype, {second + like.value.numel()});
    key = message.slice(0, 0, like.key.numel()).view(like.key.shape);
    value = message.slice(0, second, like.value.numel()).view(like.value.shape);
    held = rows;
  }
};

struct Delivery {
  Parcel parcel;
  ops::Transfer transfer;
};

class Ring {
 public:
  struct Step {
    int64_t source;  // It shows this rank its keys,
    int64_t viewer;  // and this one is shown the rank's own.
    Parts parts;
    RowRange shown;
  };

  Ring(Program& program, const ops::Ranks& ranks, const ops::Attention& problem)
      : program_(program), ranks_(ranks), problem_(problem) {
    for (int64_t distance = 1; distance < ranks.size; ++distance) {
      // Every rank has the same steps, and so one order of messages, which is what keeps NCCL from hanging.
      bool is_needed = false;
      for (int64_t rank = 0; rank < ranks.size && !is_needed; ++rank)
        is_needed = !parts(rank, before(rank, distance)).empty();
      const int64_t source = before(ranks.rank, distance);
      const int64_t viewer = (ranks.rank + distance) % ranks.size;
      if (is_needed)
        steps_.push_back(
            {source, viewer, parts(ranks.rank, source), ops::keys_of(parts(viewer, ranks.rank))});
    }
  }

  // Each visit is planned while the next step's keys travel.
  void go_round(const std::function<void(const Parts&)>& stay,
                const std::function<void(const Step&, const KeyRows&)>& visit) {
    Delivery next = fetch(0);
    stay(parts(ranks_.rank, ranks_.rank));
    for (size_t i = 0; i < steps_.size(); ++i) {
      next.transfer.finish(program_);
      const Delivery arrived = std::exchange(next, fetch(i + 1));
      visit(steps_[i], arrived.parcel);
    }
  }

 private:
  int64_t before(int64_t rank, int64_t distance) const {
    return (rank + ranks_.size - distance) % ranks_.size;
  }
  Parts parts(int64_t rank, int64_t source) const {
    return ops::parts_between(problem_, ranks_.size, rank, source);
  }

  Delivery fetch(size_t index) {
    if (index == steps_.size()) return {};
    const Step& step = steps_[index];
    if (!sent_.message || sent_.held.first != step.shown.first || sent_.held.end != step.shown.end) {
      sent_ = {program_, problem_, problem_.key.dtype, step.shown};
      copy(program_, own_keys(problem_).only(step.shown), sent_.key, sent_.value);
    }
    const Parcel parcel(program_, problem_, problem_.key.dtype, ops::keys_of(step.parts));
    return {parcel, ops::Transfer::send_receive(program_, ranks_, sent_.message, step.viewer, parcel.message,
                                                step.source)};
  }

  Program& program_;
  const ops::Ranks& ranks_;
  const ops::Attention& problem_;
  std::vector<Step> steps_;
  Parcel sent_;
};

void ring_backward(Program& program, const ops::Ranks& ranks, const ops::Attention& problem, DType dtype,
                   const PartGradients& totals, const ops::AttentionGradients& gradients) {
  const KeyRows own = own_keys(problem);
  const KeyRows own_totals = totals.empty_totals(own);
  Delivery returning;
  const auto take_back = [&] {
    returning.transfer.finish(program);
    if (returning.parcel.message) accumulate(program, returning.parcel, own_totals);
  };
  Ring(program, ranks, problem)
      .go_round([&](const Parts& parts) { totals.add(parts, own, own_totals); },
                [&](const Ring::Step& step, const KeyRows& keys) {
                  const Parcel terms(program, problem, dtype, keys.held);
                  totals.write(step.parts, keys, terms);
                  take_back();
                  const Parcel parcel(program, problem, dtype, step.shown);
                  returning = {parcel, ops::Transfer::send_receive(program, ranks, terms.message, step.source,
                                                                   parcel.message, step.viewer)};
                });
  totals.finish();
  take_back();
  copy(program, own_totals, gradients.key, gradients.value);
}

// The keys are put in order while the values travel.
KeyRows gather_keys(Program& program, const ops::Ranks& ranks, const ops::Attention& problem) {
  const auto start = [&](const Tensor& own) {
    Dims shape = own.shape;
    shape.insert(shape.begin(), ranks.size);
    const Tensor shares = program.temporary(own.dtype, shape);
    return std::pair(shares,
                     ops::Transfer(program, ranks, Collective::kAllGather, ops::dense(program, own), shares));
  };
  const auto finish = [&](std::pair<Tensor, ops::Transfer> travelling) {
    travelling.second.finish(program);
    return ops::join_shares(program, travelling.first, {1, problem.key_extents.starts});
  };
  const auto keys = start(problem.key);
  const auto values = start(problem.value);
  return {finish(keys), finish(values), {0, problem.key.size(1) * ranks.size}};
}

void gathered_backward(Program& program, const ops::Ranks& ranks, const ops::Attention& problem, DType dtype,
                       const Parts& parts, const PartGradients& totals,
                       const ops::AttentionGradients& gradients) {
  const KeyRows keys = gather_keys(program, ranks, problem);
  const KeyRows terms{program.temporary(dtype, keys.key.shape), program.temporary(dtype, keys.value.shape),
                      keys.held};
  totals.write(parts, keys, terms);
  const KeyRows sums{program.temporary(dtype, problem.key.shape),
                     program.temporary(dtype, problem.value.shape)};
  const auto scatter = [&](const Tensor& whole, const Tensor& sum) {
    return ops::Transfer(program, ranks, Collective::kReduceScatter,
                         ops::split_shares(program, whole, ranks.size, {1, problem.key_extents.starts}), sum);
  };
  ops::Transfer of_keys = scatter(terms.key, sums.key);
  ops::Transfer of_values = scatter(terms.value, sums.value);
  totals.finish();
  of_keys.finish(program);
  of_values.finish(program);
  copy(program, sums, gradients.key, gradients.value);
}

Parts gathered_parts(const Context& context, const ops::Attention& problem) {
  if (!context.gathers) return {};
  return ops::parts_between(problem, context.keys.size, context.keys.rank, ops::kAllRanks);
}

// A part of packed sequences clears the rows of the others.
bool merges(const ops::Attention& problem, const Parts& gathered) {
  return gathered.empty() || problem.query_extents.starts;
}

}  // namespace

ops::Attention attend_across(Program& program, const Context& context, const Attender& attender,
                             const ops::Attention& problem, const ops::AttentionResults& results) {
  const ops::Ranks& ranks = context.keys;
  if (!ranks) {
    attender.forward(program, problem, results);
    return problem;
  }
  const Parts gathered = gathered_parts(context, problem);
  PartResults totals(program, attender, problem, ranks.size, merges(problem, gathered), results);
  if (context.gathers) {
    totals.add(gathered, gather_keys(program, ranks, problem));
  } else {
    Ring(program, ranks, problem)
        .go_round([&](const Parts& parts) { totals.add(parts, own_keys(problem)); },
                  [&](const Ring::Step& step, const KeyRows& keys) { totals.add(step.parts, keys); });
  }
  return totals.finish();
}

void attend_across_backward(Program& program, const Context& context, const Attender& attender,
                            const ops::Attention& problem, const ops::AttentionResults& results,
                            const Tensor& grad_out, const ops::AttentionGradients& gradients) {
  const ops::Ranks& ranks = context.keys;
  if (!ranks) return attender.backward(program, problem, results, grad_out, gradients);
  const Parts gathered = gathered_parts(context, problem);
  const PartGradients totals(program, attender, problem, merges(problem, gathered), results, grad_out,
                             gradients);
  if (context.gathers)
    return gathered_backward(program, ranks, problem, attender.dtype, gathered, totals, gradients);
  ring_backward(program, ranks, problem, attender.dtype, totals, gradients);
}

}  // namespace ng::layers

#include "layers/part_totals.h"

#include <utility>

#include "ops/attention/merge.h"
#include "ops/attention/swamped_rows.h"
#include "ops/context/totals.h"
#include "ops/copy/copy.h"
#include "ops/optimizer/qk_clip.h"

namespace ng::layers {
namespace {

// The sinks are in the total from its start.
void prepare_to_merge(ops::Attention& part) {
  // Backward may give a part the sinks, for their gradient. That must not change who draws the mask.
  if (part.sink_logits && part.dropout != 0 && part.backend == ops::AttentionBackend::kFastest)
    part.backend = ops::AttentionBackend::kTiled;
  part.has_sink = false;
  part.sink_logits = {};
  part.is_part = true;
}

Tensor statistics_of(const ops::AttentionPart& part, const Tensor& log_sum_exp) {
  return log_sum_exp.slice(2, part.queries.first, part.queries.count());
}

Tensor as_row(const Tensor& vector) { return vector.view({1, 1, 1, vector.numel()}); }

}  // namespace

void accumulate(Program& program, const KeyRows& terms, const KeyRows& totals) {
  const KeyRows rows = totals.only(terms.held);
  ops::accumulate(program, terms.key, rows.key);
  ops::accumulate(program, terms.value, rows.value);
}

void copy(Program& program, const KeyRows& source, const Tensor& key, const Tensor& value) {
  ops::copy(program, source.key, key);
  ops::copy(program, source.value, value);
}

PartResults::PartResults(Program& program, const Attender& attender, const ops::Attention& problem,
                         int64_t ranks, bool merges, ops::AttentionResults results)
    : program_(program), attender_(attender), problem_(problem), results_(std::move(results)) {
  const int64_t heads = problem.query.size(2);
  if (results_.max_logit) ops::start_softmax(program, results_.max_logit.view({1, heads, 1}));
  if (!merges) return;
  total_ = ops::empty_total(program, results_.out.shape);
  const Tensor sinks = problem.has_sink && !problem.sink_logits ? program.zeros(DType::kFloat32, {heads})
                                                                : problem.sink_logits;
  ops::start_softmax(program, results_.log_sum_exp, sinks, {ranks, problem.query_extents.starts});
}

void PartResults::add(const std::vector<ops::AttentionPart>& parts, const KeyRows& keys) {
  const bool merges = static_cast<bool>(total_);
  for (const ops::AttentionPart& part : parts) {
    auto [problem, skipped] =
        ops::place_part(program_, problem_, part, keys.key, keys.value, keys.held, merges);
    if (merges) prepare_to_merge(problem);
    const Tensor out = part.of_queries(results_.out);
    const Tensor statistics = statistics_of(part, results_.log_sum_exp);
    const ops::AttentionResults own{
        merges ? program_.temporary(out.dtype, out.shape) : out,
        program_.temporary(DType::kFloat32, statistics.shape),
        results_.max_logit ? program_.temporary(DType::kFloat32, results_.max_logit.shape) : Tensor{}};
    attender_.forward(program_, problem, own);
    if (own.max_logit) ops::raise_max_logit(program_, attender_.op, own.max_logit, results_.max_logit);
    const Tensor latest = merges ? ops::dense(program_, statistics) : own.log_sum_exp;
    if (merges) ops::merge_attention(program_, attender_.op, own, skipped, {part.of_queries(total_), latest});
    if (latest.buffer != statistics.buffer) ops::copy(program_, latest, statistics);
    if (!first_) first_ = std::move(problem);
  }
}

ops::Attention PartResults::finish() {
  if (total_ && problem_.bias) ops::clear_swamped_rows(program_, {problem_, total_, results_.log_sum_exp});
  if (total_) ops::copy(program_, total_, results_.out);
  if (first_) return *first_;
  return {.query = problem_.query, .key = problem_.key, .value = problem_.value};
}

PartGradients::PartGradients(Program& program, const Attender& attender, const ops::Attention& problem,
                             bool merges, ops::AttentionResults results, Tensor grad_out,
                             ops::AttentionGradients gradients)
    : program_(program),
      attender_(attender),
      problem_(problem),
      merges_(merges),
      results_(std::move(results)),
      grad_out_(std::move(grad_out)),
      gradients_(std::move(gradients)) {
  const auto total = [&](const Tensor& like) {
    return like ? ops::empty_total(program, like.shape) : Tensor{};
  };
  totals_ = {.query = merges ? total(gradients_.query) : Tensor{},
             .bias = total(gradients_.bias),
             .sink_logits = total(gradients_.sink_logits)};
}

KeyRows PartGradients::empty_totals(const KeyRows& keys) const {
  return {ops::empty_total(program_, keys.key.shape), ops::empty_total(program_, keys.value.shape),
          keys.held};
}

void PartGradients::differentiate(const ops::AttentionPart& part, const KeyRows& keys,
                                  const KeyRows& terms) const {
  ops::Attention problem =
      ops::place_part(program_, problem_, part, keys.key, keys.value, keys.held, false).problem;
  if (merges_) prepare_to_merge(problem);
  const auto room = [&](const Tensor& like) { return program_.temporary(like.dtype, like.shape); };
  ops::AttentionGradients own{part.of_queries(gradients_.query), terms.key, terms.value};
  if (merges_) own.query = room(own.query);
  if (totals_.bias) own.bias = room(problem.bias);
  if (totals_.sink_logits && part.is_first) {
    problem.has_sink = true;
    problem.sink_logits = ops::cast(program_, problem_.sink_logits, DType::kFloat32);
    own.sink_logits = room(problem.sink_logits);
  }
  const Tensor statistics = ops::dense(program_, statistics_of(part, results_.log_sum_exp));
  attender_.backward(program_, problem, {part.of_queries(results_.out), statistics},
                     part.of_queries(grad_out_), own);
  if (merges_) ops::accumulate(program_, own.query, part.of_queries(totals_.query));
  if (own.bias) ops::accumulate(program_, own.bias, part.of_scores(totals_.bias));
  if (own.sink_logits) ops::accumulate(program_, as_row(own.sink_logits), as_row(totals_.sink_logits));
}

void PartGradients::add(const std::vector<ops::AttentionPart>& parts, const KeyRows& keys,
                        const KeyRows& totals) const {
  for (const ops::AttentionPart& part : parts) {
    const KeyRows like = keys.only(part.keys);
    const KeyRows terms{program_.temporary(attender_.dtype, like.key.shape),
                        program_.temporary(attender_.dtype, like.value.shape), part.keys};
    differentiate(part, keys, terms);
    accumulate(program_, terms, totals);
  }
}

void PartGradients::write(const std::vector<ops::AttentionPart>& parts, const KeyRows& keys,
                          const KeyRows& terms) const {
  if (parts.size() == 1 && parts.front().keys.count() == keys.held.count())
    return differentiate(parts.front(), keys, terms);
  const KeyRows totals = empty_totals(keys);
  add(parts, keys, totals);
  copy(program_, totals, terms.key, terms.value);
}

void PartGradients::finish() const {
  using Gradients = ops::AttentionGradients;
  for (const auto member : {&Gradients::query, &Gradients::bias, &Gradients::sink_logits}) {
    if (totals_.*member) ops::copy(program_, totals_.*member, gradients_.*member);
  }
}

}  // namespace ng::layers

#include "layers/context_attention.h"

#include "layers/head_exchange.h"
#include "layers/shared_keys.h"
#include "ops/attention/attention_checks.h"
#include "ops/attention/per_head.h"
#include "ops/collective/collective.h"
#include "ops/context/parts.h"
#include "ops/copy/copy.h"
#include "ops/fp8_attention/tokens.h"

namespace ng::layers {

// The front end has refused what a user can get wrong, since it can tell the other ranks.
void ContextAttention::check(Pass& pass) const {
  const int64_t queries = given_.query.size(1);
  const int64_t keys = given_.key.size(1);
  const bool packed = static_cast<bool>(given_.query_extents.starts);
  ops::Attention plain = given_;
  plain.query.dtype = plain.key.dtype = plain.value.dtype = attender_.dtype;
  plain.bias = plain.hidden = plain.query_extents.padding = plain.key_extents.padding = {};
  plain.bias_before_scale = false;
  ops::check_attention(pass.op, plain);
  ensure(packed || (queries % 2 == 0 && keys % 2 == 0), "a share has two chunks");
  ensure(given_.key.size(2) % context_.heads.size == 0, "the heads divide among the ranks");
  ensure(!(given_.bias || given_.hidden) || !packed, "scores have the rank's queries");
  ensure(!context_.keys || !(given_.window.is_bounded() || given_.alibi) || queries == keys,
         "a diagonal runs between equal shares");
  ops::compare_shapes(pass.program, pass.op, "the share of [queries, batch, keys]",
                      context_.heads ? context_.heads : context_.keys, {queries, given_.query.size(0), keys});
}

Tensor ContextAttention::encode(Program& program, Tensor& heads, ops::Quantizer quantizer,
                                const Tensor& real_rows) const {
  quantizer.power_of_two = true;  // As in ops::fp8_attention().
  ops::Producer values = ops::tokens(program, heads, heads.dtype, {.real_rows = real_rows});
  quantizer = context_.sharing(program, values, quantizer);
  heads = program.temporary(quantizer.format, heads.shape);
  Tensor scale_inv = program.temporary(DType::kFloat32, {1});
  ops::write(program, values, quantizer,
             {.rowwise = heads.view({values.rows, values.cols}), .scale_inv = scale_inv});
  return scale_inv;
}

void ContextAttention::quantize(Pass& pass, const Fp8Attention& fp8) {
  Program& program = pass.program;
  ops::RealRows real_rows(program,
                          {ops::with_own_extents(program, given_, context_.size(), context_.rank())});
  const std::array inputs{&problem_.query, &problem_.key, &problem_.value};
  for (const auto slot : {Fp8Attention::kQuery, Fp8Attention::kKey, Fp8Attention::kValue}) {
    Tensor& heads = *inputs[slot];
    Tensor& scale_inv = attender_.scales_inv[slot];
    if (scale_inv) continue;
    const ops::SideOf side = slot == Fp8Attention::kQuery ? ops::SideOf::kQueries : ops::SideOf::kKeys;
    scale_inv = encode(program, heads, fp8.quantizer(pass, slot), real_rows.of(side));
  }
}

// The last axis of `per_head` has all heads.
Tensor ContextAttention::own_heads(const Tensor& per_head) const {
  const int64_t count = given_.query.size(2) / context_.heads.size;
  return per_head ? per_head.slice(-1, context_.heads.rank * count, count) : per_head;
}

void ContextAttention::take_own_heads(Program& program) {
  std::array inputs{Traded{problem_.query, {}, given_.query_extents.starts},
                    Traded{problem_.key, {}, given_.key_extents.starts},
                    Traded{problem_.value, {}, given_.key_extents.starts}};
  trade_for_heads(program, context_, inputs);
  problem_.query = inputs[0].by_heads;
  problem_.key = inputs[1].by_heads;
  problem_.value = inputs[2].by_heads;
  problem_.bias = scores_for_heads(program, context_, problem_.bias);
  problem_.hidden = scores_for_heads(program, context_, problem_.hidden);
  problem_.alibi_slopes = own_heads(problem_.alibi_slopes);
  problem_.sink_logits = own_heads(problem_.sink_logits);
}

void ContextAttention::forward(Pass& pass, const ops::Attention& problem,
                               const std::array<Tensor, 3>& scales_inv, const Fp8Attention::Output& output) {
  Program& program = pass.program;
  pass.calls_back = true;
  given_ = problem_ = problem;
  attender_ = {pass.op, output.values.dtype, scales_inv, fp8_ && !fp8_->quantizes_gradient()};
  sinks_want_gradient_ = pass.wants_gradient(problem.sink_logits);
  check(pass);
  if (problem.alibi && !problem.alibi_slopes)
    problem_.alibi_slopes = ops::default_alibi_slopes(program, problem.query.size(2));
  if (problem.dropout != 0)  // The ranks may have one seed.
    problem_.random_state = ops::fork_random_state(program, problem.random_state, context_.rank());
  if (fp8_ && fp8_->quantizes()) quantize(pass, Fp8Attention(*fp8_));
  if (context_.heads) take_own_heads(program);
  attend(program, output, true);
  if (fp8_ && !fp8_->quantizes()) {
    Fp8Attention(*fp8_).calibrate(pass,
                                  ops::with_own_extents(program, given_, context_.size(), context_.rank()),
                                  output.as_heads(output.values));
  }
}

void ContextAttention::attend(Program& program, const Fp8Attention::Output& output, bool reports) {
  const Tensor out = output.as_heads(output.values);
  const Dims& shape = problem_.query.shape;
  results_ = {context_.heads ? program.temporary(out.dtype, shape.with_last(out.cols())) : out,
              program.temporary(DType::kFloat32, {shape[0], shape[2], shape[1]}),
              output.max_logit ? program.temporary(DType::kFloat32, {shape[2]}) : Tensor{}};
  first_part_ = attend_across(program, context_, attender_, problem_, results_);
  if (context_.heads)
    trade_for_tokens(program, context_, std::array{Traded{out, results_.out, given_.query_extents.starts}});
  if (output.max_logit && reports) report_max_logit(program, output.max_logit);
  results_.max_logit = {};
  if (const auto& codes = output.codes) {
    ops::Producer values = ops::identity(program, output.values);
    const ops::Quantizer quantizer = context_.sharing(program, values, codes->quantizer);
    ops::quantize_into(program, values, quantizer, codes->quantized);
  }
}

void ContextAttention::report_max_logit(Program& program, const Tensor& max_logit) const {
  const Tensor& own = results_.max_logit;
  if (context_.keys) ops::Transfer(program, context_.keys, ops::Collective::kMax, own, own).finish(program);
  ops::copy(program, context_.heads ? ops::all_gather(program, context_.heads, own) : own, max_logit);
}

void ContextAttention::keep_inputs(Program& program) const {
  for (const Tensor& tensor : {problem_.query, problem_.key, problem_.value, problem_.bias, problem_.hidden,
                               problem_.alibi_slopes, problem_.random_state}) {
    program.keep(tensor);
  }
  for (const Tensor& scale_inv : attender_.scales_inv) program.keep(scale_inv);
}

void ContextAttention::keep_output(Program& program) const {
  program.keep(results_.out);
  program.keep(results_.log_sum_exp);
}

void ContextAttention::backward(Pass& pass, const Tensor& grad_out, const ops::AttentionGradients& gradients,
                                std::span<const ops::ScaleState> states) const {
  Program& program = pass.program;
  Attender attender = attender_;
  const Tensor& query_starts = given_.query_extents.starts;
  Traded upstream{grad_out, {}, query_starts};
  if (fp8_ && fp8_->quantizes_gradient()) {
    ops::RealRows real_rows(program,
                            {ops::with_own_extents(program, given_, context_.size(), context_.rank())});
    attender.grad_scale_inv =
        encode(program, upstream.by_tokens, Fp8Attention(*fp8_).grad_quantizer(pass, states),
               real_rows.of(ops::SideOf::kQueries));
  }
  if (!context_.heads)
    return attend_across_backward(program, context_, attender, problem_, results_, upstream.by_tokens,
                                  gradients);

  trade_for_heads(program, context_, {&upstream, 1});
  const auto room = [&](const Tensor& input) { return program.temporary(attender.dtype, input.shape); };
  if (gradients.sink_logits) ops::fill_zero(program, gradients.sink_logits);
  const ops::AttentionGradients own{
      .query = room(problem_.query),
      .key = room(problem_.key),
      .value = room(problem_.value),
      .bias = gradients.bias ? program.temporary(gradients.bias.dtype, problem_.bias.shape) : Tensor{},
      .sink_logits = own_heads(gradients.sink_logits)};
  attend_across_backward(program, context_, attender, problem_, results_, upstream.by_heads, own);
  if (own.bias) scores_for_tokens(program, context_, own.bias, gradients.bias);
  const Tensor& key_starts = given_.key_extents.starts;
  trade_for_tokens(
      program, context_,
      std::array{Traded{gradients.query, own.query, query_starts}, Traded{gradients.key, own.key, key_starts},
                 Traded{gradients.value, own.value, key_starts}});
}

std::string ContextAttention::backend(const Target& target, bool backward, bool bias_gradient) const {
  return attender_.backend(target, first_part_, backward, bias_gradient, sinks_want_gradient_);
}

}  // namespace ng::layers

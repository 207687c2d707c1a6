#include "layers/dot_product_attention.h"

#include <algorithm>

#include "core/checks.h"
#include "layers/stored_matrix.h"
#include "ops/copy/copy.h"
#include "ops/optimizer/qk_clip.h"

namespace ng::layers {
namespace {

Tensor with_four_axes(const Tensor& tensor) {
  if (!tensor) return tensor;
  Dims shape = tensor.shape;
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return tensor.view(shape);
}

// `rows` is the queries or the keys, batch first, of one of so many `ranks`.
ops::Extents checked_extents(std::string_view op, ops::Extents extents, const Tensor& rows, int64_t ranks,
                             std::string_view mask_name, std::string_view side) {
  const int64_t batch = rows.size(0);
  if (extents.padding) {
    const Dims expected{batch, 1, 1, rows.size(1) * ranks};
    require(extents.padding.shape == expected,
            "{}: {} has shape {}. For padding among the {}, pass one of shape {}: [batch, 1, 1, length].", op,
            mask_name, extents.padding.shape, side == "q" ? "queries" : "keys", expected);
    extents.padding = extents.padding.select(1, 0).select(1, 0);
  }
  require(!extents.cumulative || extents.starts || extents.cumulative.numel() == batch + 1,
          "{}: cu_seqlens_{} has {} entries, but the batch size is {}. Pass one more entry than that.", op,
          side, extents.cumulative.numel(), batch);
  extents.longest = std::min(extents.longest, rows.size(1) * ranks);
  return extents;
}

// A mask or a bias, which broadcasts to `scores`. An extent of -1 there may be any.
Tensor checked_scores(std::string_view op, std::string_view name, const Tensor& given, const Dims& scores) {
  if (!given) return given;
  bool fits = given.rank() <= 4;
  for (int axis = 1; fits && axis <= given.rank(); ++axis) {
    const int64_t wanted = scores[4 - axis];
    fits = wanted == -1 || given.size(-axis) == 1 || given.size(-axis) == wanted;
  }
  require(fits,
          "{}: {} has shape {}. Pass one that broadcasts to [{}, {}, {}, {}]: [batch, heads, queries, keys].",
          op, name, given.shape, scores[0], scores[1],
          scores[2] == -1 ? "max_seqlen_q" : format("{}", scores[2]),
          scores[3] == -1 ? "max_seqlen_kv" : format("{}", scores[3]));
  return with_four_axes(given);
}

Tensor checked_slopes(Pass& pass, const Tensor& slopes, int64_t sequences, int64_t heads) {
  if (!slopes) return slopes;
  Check(pass.op, "alibi_slopes", slopes).wide();
  require(slopes.shape == Dims{heads} || slopes.shape == Dims{sequences, heads},
          "{}: alibi_slopes has shape {}. Pass one for each head: [{}] or [{}, {}].", pass.op, slopes.shape,
          heads, sequences, heads);
  if (pass.wants_gradient(slopes)) {
    fail(Fault::kUnsupported,
         "{}: alibi_slopes requires a gradient, which attention does not compute. Detach it.", pass.op);
  }
  return ops::cast(pass.program, slopes, DType::kFloat32);
}

void keep_options(Program& program, const ops::Attention& a) {
  for (const Tensor& tensor :
       {a.page_table, a.hidden, a.bias, a.alibi_slopes, a.sink_logits, a.random_state}) {
    program.keep(tensor);
  }
  for (const ops::Extents& extents : {a.query_extents, a.key_extents}) {
    for (const Tensor& tensor : {extents.lengths, extents.cumulative, extents.padding, extents.starts})
      program.keep(tensor);
  }
}

// Reports the output's codes and scales, and returns a stand-in for it that has one element of memory.
Tensor attend_to_codes(Pass& pass, DotProductAttention& attention, const Heads& inputs, bool wanted) {
  Program& program = pass.program;
  const DotProductAttentionOptions& options = attention.options();
  const Fp8AttentionOptions fp8 = options.fp8.value_or(Fp8AttentionOptions{});
  ensure(fp8.quantizes(), "only FP8 attention quantizes its output");
  const ops::Quantizer quantizer = Fp8Attention(fp8).quantizer(pass, Fp8Attention::kOut);
  const Dims shape{inputs.query.rows() / options.heads, options.heads * options.value_size};
  const ops::Quantized out{
      .rowwise = {program.temporary(quantizer.format, shape), program.temporary(DType::kFloat32, {1})},
      .scale = program.temporary(DType::kFloat32, {1})};
  const Tensor merged = attention.forward(pass, inputs, wanted, QuantizerTarget{quantizer, out});
  for (const Tensor& tensor : {retyped(out.rowwise.data, DType::kUInt8), out.rowwise.scale_inv, out.scale}) {
    pass.add_report(tensor);
  }
  return program.temporary(merged.dtype, {1}).repeated(merged.shape);
}

}  // namespace

Tensor DotProductAttention::batch_first(const Tensor& heads) const {
  return options_.layout == Layout::kSequenceFirst ? heads.transposed(0, 1) : with_four_axes(heads);
}

ops::Attention DotProductAttention::problem_for(Pass& pass, const Heads& inputs) const {
  ops::Attention problem = options_.attention;
  problem.wants_max_logit = problem.wants_max_logit || options_.running_max_logit;
  problem.query = batch_first(inputs.query);
  problem.key = batch_first(inputs.key);
  problem.value = batch_first(inputs.value);
  if (options_.cached_step) options_.cached_step.redirect(pass, options_.layout == Layout::kPacked, problem);
  const std::string& mask_name = options_.mask_name;
  const int64_t ranks = options_.context.size();
  problem.query_extents =
      checked_extents(pass.op, problem.query_extents, problem.query, ranks, mask_name, "q");
  problem.key_extents = checked_extents(pass.op, problem.key_extents, problem.key, ranks, mask_name, "kv");

  const Tensor& query_starts = problem.query_extents.starts;
  const Tensor& key_starts = problem.key_extents.starts;
  require(!query_starts || !key_starts || query_starts.numel() == key_starts.numel(),
          "{}: cu_seqlens_q has {} entries, and cu_seqlens_kv has {}. Pass as many of each.", pass.op,
          query_starts.numel(), key_starts.numel());
  const int64_t sequences = query_starts ? query_starts.numel() - 1 : problem.query.size(0);
  const Dims scores{sequences, options_.heads, query_starts ? -1 : problem.query.size(1),
                    key_starts || problem.page_table ? -1 : problem.key.size(1) * ranks};
  Check(pass.op, "core_attention_bias", problem.bias).wide();
  Check(pass.op, "softmax_offset", problem.sink_logits).wide().shape({options_.heads});
  problem.hidden = checked_scores(pass.op, mask_name, problem.hidden, scores);
  problem.bias = checked_scores(pass.op, "core_attention_bias", problem.bias, scores);
  problem.alibi_slopes = checked_slopes(pass, problem.alibi_slopes, sequences, options_.heads);
  return problem;
}

Tensor DotProductAttention::merged_output() const {
  return out_.view(
      Dims(out_.shape.begin(), out_.shape.end() - 1).with_last(options_.heads * options_.value_size));
}

Fp8Attention::Output DotProductAttention::allocate(Program& program, DType dtype, const Dims& shape,
                                                   const std::optional<QuantizerTarget>& codes) {
  const Tensor& query = problem_.query;
  out_ = program.temporary(dtype, shape);
  codes_ = codes;
  if (differentiates_)
    log_sum_exp_ = program.temporary(DType::kFloat32, {query.size(0), options_.heads, query.size(1)});
  const DType logit_dtype = options_.running_max_logit ? DType::kFloat32 : dtype;
  const Tensor merged = merged_output();
  return {merged.view({merged.rows(), merged.cols()}), codes,
          [this](const Tensor& matrix) { return batch_first(matrix.view(out_.shape)); }, log_sum_exp_,
          problem_.wants_max_logit ? program.temporary(logit_dtype, {options_.heads}) : Tensor{}};
}

void DotProductAttention::keep(Program& program) {
  keep_options(program, problem_);
  if (context_) {
    context_->keep_inputs(program);
  } else if (fp8_) {
    fp8_->keep_inputs(program);
  } else {
    for (const Tensor& tensor : {problem_.query, problem_.key, problem_.value}) program.keep(tensor);
  }
  if (options_.recompute) {
    if (codes_) codes_->quantized.keep_scale(program);
    return;
  }
  if (context_) return context_->keep_output(program);
  program.keep(log_sum_exp_);
  fp8_ ? fp8_->keep_output(program) : program.keep(out_);
}

Tensor DotProductAttention::forward(Pass& pass, const Heads& inputs, bool inputs_want_gradient,
                                    const std::optional<QuantizerTarget>& codes) {
  Program& program = pass.program;
  problem_ = problem_for(pass, inputs);
  differentiates_ =
      inputs_want_gradient || pass.wants_gradient(problem_.bias) || pass.wants_gradient(problem_.sink_logits);
  const DType dtype = is_fp8(problem_.query.dtype) ? inputs.dtype : problem_.query.dtype;
  const Fp8Attention::Output output =
      allocate(program, dtype, inputs.query.shape.with_last(options_.value_size), codes);
  const Tensor& running = options_.running_max_logit;
  const Tensor& max_logit = output.max_logit;
  if (options_.context) {
    context_.emplace(options_.context, options_.fp8).forward(pass, problem_, inputs.scales_inv, output);
  } else if (options_.fp8 && options_.fp8->quantizes()) {
    fp8_.emplace(*options_.fp8).forward(pass, problem_, inputs.scales_inv, output);
  } else {
    ops::attention(program, pass.op, problem_, {batch_first(out_), log_sum_exp_, max_logit});
    if (options_.fp8) Fp8Attention(*options_.fp8).calibrate(pass, problem_, batch_first(out_));
  }
  if (differentiates_) keep(program);
  if (running) ops::raise_max_logit(program, pass.op, max_logit, running);
  if (options_.attention.wants_max_logit) pass.add_report(ops::cast(program, max_logit, dtype));
  pass.attention_backends.emplace_back([target = program.target(), op = pass.op, problem = problem_,
                                        fp8 = fp8_, context = context_, has_backward = differentiates_,
                                        bias_gradient = pass.wants_gradient(problem_.bias)](bool backward) {
    if (backward && !has_backward) return std::string();
    if (context) return context->backend(target, backward, bias_gradient);
    return fp8 ? fp8->backend(target, op, backward, bias_gradient)
               : ops::attention_backend(target, op, problem, backward, bias_gradient);
  });
  return merged_output();
}

// It finds the largest scores again if forward() did, since they bear on the choice of a back end.
DotProductAttention::Repeated DotProductAttention::repeat(Pass& pass, bool columnwise) {
  Program& program = pass.program;
  std::optional<QuantizerTarget> codes;
  if (codes_) {
    const Tensor& earlier = codes_->quantized.rowwise.data;
    codes = QuantizerTarget::allocate(program, once_more(codes_->quantizer, codes_->quantized),
                                      earlier.rows(), earlier.cols(), columnwise);
  }
  const Fp8Attention::Output output = allocate(program, out_.dtype, out_.shape, codes);
  if (context_) {
    context_->repeat(pass, output);
  } else if (fp8_) {
    fp8_->repeat(pass, output);
  } else {
    ops::attention(program, pass.op, problem_, {batch_first(out_), log_sum_exp_, output.max_logit});
  }
  return {output.values, codes ? codes->quantized : ops::Quantized{}};
}

void DotProductAttention::backward(Pass& pass, const Tensor& grad_out, const Heads& gradients,
                                   std::span<const ops::ScaleState> states,
                                   ops::QuerySums* query_sums) const {
  options_.cached_step.refuse_gradients(pass);
  const Tensor grad = batch_first(ops::reshape(pass.program, grad_out, out_.shape));
  ops::AttentionGradients all{
      batch_first(gradients.query), batch_first(gradients.key), batch_first(gradients.value),
      with_four_axes(pass.new_gradient(options_.attention.bias)), pass.new_gradient(problem_.sink_logits)};
  if (context_) return context_->backward(pass, grad, all, states);
  if (fp8_) return fp8_->backward(pass, grad, all, states);
  all.query_sums = query_sums;
  ops::attention_backward(pass.program, pass.op, problem_, {batch_first(out_), log_sum_exp_}, grad, all);
}

void plan_attention(Pass& pass, std::optional<DType> conversion, const DotProductAttentionOptions& options,
                    const Heads& inputs, const AttentionCodes& codes) {
  const DType dtype = conversion.value_or(inputs.query.dtype);
  const Layout layout = options.layout;
  const auto prepare = [&](const char* name, const Tensor& tensor, int64_t heads, int64_t size,
                           const Tensor& bytes) {
    Check(pass.op, name, tensor).present().wide().dtype(conversion ? tensor.dtype : dtype);
    const char* dense_axes = layout == Layout::kSequenceFirst ? "sequence, batch" : "batch, sequence";
    require(tensor.rank() == (layout == Layout::kPacked ? 3 : 4) && tensor.size(-2) == heads &&
                tensor.cols() == size,
            "{}: {} has shape {}. Pass one of [{}, {}, {}].", pass.op, name, tensor.shape,
            layout == Layout::kPacked ? "tokens" : dense_axes, heads, size);
    Check(pass.op, format("{}'s codes", name), bytes).fp8().shape(tensor.shape);
    return bytes ? bytes : ops::cast(pass.program, tensor, dtype);
  };
  const auto& [query, key, value] = codes.inputs;
  const Heads converted{
      prepare("query_layer", inputs.query, options.heads, options.key_size, query.data),
      prepare("key_layer", inputs.key, options.kv_heads, options.key_size, key.data),
      prepare("value_layer", inputs.value, options.kv_heads, options.value_size, value.data),
      {query.scale_inv, key.scale_inv, value.scale_inv},
      dtype};
  DotProductAttention attention(options);
  const bool wanted = pass.wants_gradient(std::vector{inputs.query, inputs.key, inputs.value});
  pass.add_result(codes.quantizes_output ? attend_to_codes(pass, attention, converted, wanted)
                                         : attention.forward(pass, converted, wanted));

  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const auto room = [&](const Tensor& input) { return later.program.temporary(dtype, input.shape); };
    const Heads gradients{room(inputs.query), room(inputs.key), room(inputs.value)};
    DotProductAttention stage = attention;  // One forward plan may be followed by several backward ones.
    if (options.recompute) stage.repeat(later, false);
    stage.backward(later, given.gradients.at(0), gradients, given.attention_states);
    later.add_gradient(inputs.query, gradients.query);
    later.add_gradient(inputs.key, gradients.key);
    later.add_gradient(inputs.value, gradients.value);
  };
}

}  // namespace ng::layers

#include "ops/attention/attention.h"

#include <algorithm>
#include <utility>

#include "ops/attention/attention_backends.h"
#include "ops/attention/attention_checks.h"
#include "ops/attention/heads.h"
#include "ops/attention/per_head.h"
#include "ops/attention/sm90_pass.h"
#include "ops/attention/spans.h"
#include "ops/attention/swamped_rows.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

Arguments<AttentionParams> arguments(const AttentionPass& pass) {
  Arguments<AttentionParams> args;
  args->sequences = pass.sequences();
  args->query_heads = pass.query.size(2);
  args->key_heads = pass.key.size(2);
  args->group = args->key_heads == 0 ? 0 : args->query_heads / args->key_heads;
  args->key_size = pass.key.cols();
  args->value_size = pass.value.cols();
  bind_side(args, args->queries, pass, SideOf::kQueries);
  bind_side(args, args->keys, pass, SideOf::kKeys);

  const auto bind_rows = [&](HeadsRef& field, const Tensor& tensor, const Side& side) {
    bind_heads(args, field, tensor);
    if (side.packed) field.batch_stride = 0;
  };
  bind_rows(args->query, pass.query, args->queries);
  bind_rows(args->key, pass.key, args->keys);
  bind_rows(args->value, pass.value, args->keys);
  bind_rows(args->out, pass.out, args->queries);
  bind_rows(args->grad_out, pass.grad_out, args->queries);
  bind_rows(args->grad_query, pass.gradients.query, args->queries);
  bind_rows(args->grad_key, pass.gradients.key, args->keys);
  bind_rows(args->grad_value, pass.gradients.value, args->keys);
  args.bind(args->log_sum_exp, pass.log_sum_exp);
  args.bind(args->row_max, pass.row_max);

  if (pass.page_table) {
    args.bind(args->page_table, pass.page_table);
    args->pages_each = pass.page_table.cols();
    args->page_size = pass.key.size(1);
    args->pages = pass.key.size(0);
  }

  const auto bind_scores = [&](ScoresRef& field, const Tensor& tensor) {
    if (!tensor) return;
    const auto stride = [&](int axis) { return tensor.size(axis) == 1 ? 0 : tensor.stride(axis); };
    field = {nullptr, tensor.dtype, stride(0), stride(1), stride(2), stride(3)};
    args.bind(field.data, tensor);
  };
  args->scale = pass.scale;
  args->bias_scale = pass.bias_before_scale ? pass.scale : 1;
  bind_scores(args->bias, pass.bias);
  bind_scores(args->hidden, pass.hidden);
  bind_scores(args->grad_bias, pass.gradients.bias);
  args.bind(args->slopes, pass.alibi_slopes);
  args->slopes_stride = pass.alibi_slopes.rank() == 2 ? args->query_heads : 0;
  args.bind(args->sinks, pass.sink_logits);

  const int64_t no_bound = args->queries.rows + args->keys.rows + 1 + (pass.diagonal_shifts ? kMostShift : 0);
  const auto bound = [&](int64_t keys) { return keys < 0 ? no_bound : std::min(keys, no_bound); };
  args->left = bound(pass.window.left);
  args->right = bound(pass.window.right);
  args->bottom_right = pass.window.bottom_right;
  args.bind(args->shifts, pass.diagonal_shifts);
  if (pass.dropout != 0) args.bind(args->random_state, pass.random_state);
  args->rate = drop_rate(pass.dropout);
  return args;
}

// Brings the small tensors to the form that AttentionPass promises. In their usual form that takes no launch.
void complete(Program& program, AttentionPass& pass) {
  const int64_t heads = pass.query.size(2);
  pass.sink_logits = cast(program, pass.sink_logits, DType::kFloat32);
  for (Tensor* tensor : {&pass.page_table, &pass.alibi_slopes, &pass.sink_logits, &pass.diagonal_shifts}) {
    if (!tensor->is_contiguous()) *tensor = dense(program, *tensor);
  }
  if (pass.alibi && !pass.alibi_slopes) pass.alibi_slopes = default_alibi_slopes(program, heads);
  if (pass.has_sink && !pass.sink_logits) pass.sink_logits = program.zeros(DType::kFloat32, {heads});
  if (pass.wants_max_logit && !pass.is_backward()) {
    pass.row_max = program.temporary(DType::kFloat32, {pass.query.size(0), heads, pass.query.size(1)});
  }
  find_spans(program, pass);
}

void plan(Program& program, std::string_view op, const AttentionPass& given, const Tensor& max_logit) {
  const AttentionChoice choice = choose_attention(program.target(), op, given);
  const auto back_end = [&](AttentionPass& pass, const Arguments<AttentionParams>& args) {
    if (choice.graph) {
      cudnn::plan(program, pass, args, choice.form,
                  [&](const cudnn::Problem& problem) { cudnn::append(program, choice.graph, problem); });
    } else if (choice.pipelined) {
      sm90::plan(program, pass, args);
    } else if (program.target().cuda) {
      attention_cuda(program, pass, args);
    } else {
      attention_cpu(program, pass, args);
    }
  };
  plan_attention_pass(program, given, max_logit, choice.layouts, back_end);
}

}  // namespace

void plan_attention_pass(Program& program, AttentionPass pass, const Tensor& max_logit,
                         const cudnn::Layouts& layouts, const AttentionKernels& back_end) {
  const auto stand_in = [&](const Tensor& tensor) { return program.temporary(tensor.dtype, tensor.shape); };
  for (Tensor* input : pass.inputs()) {
    if (layouts.reads(*input)) continue;
    const Tensor given = std::exchange(*input, stand_in(*input));
    copy(program, given, *input);
  }
  std::vector<std::pair<Tensor, Tensor>> deliveries;
  for (Tensor* output : pass.outputs()) {
    if (layouts.writes(*output)) continue;
    const Tensor given = std::exchange(*output, stand_in(*output));
    deliveries.emplace_back(*output, given);
  }
  complete(program, pass);

  const Arguments<AttentionParams> args = arguments(pass);
  back_end(pass, args);
  if (pass.bias && !pass.is_backward()) clear_swamped_rows(program, pass);
  clear_padding(program, pass);
  if (max_logit) reduce_max_logit(program, args, max_logit);
  if (pass.gradients.sink_logits) reduce_sink_gradient(program, pass, args);
  for (const auto& [written, wanted] : deliveries) copy(program, written, wanted);
}

void attention(Program& program, std::string_view op, const Attention& attention,
               const AttentionResults& results) {
  check_attention_forward(op, attention, results);
  AttentionPass pass{attention, results.out, results.log_sum_exp};
  if (pass.bias && !pass.log_sum_exp) {  // It tells which rows the bias has swamped.
    const Dims& shape = pass.query.shape;
    pass.log_sum_exp = program.temporary(DType::kFloat32, {shape[0], shape[2], shape[1]});
  }
  plan(program, op, pass, results.max_logit);
}

void attention_backward(Program& program, std::string_view op, const Attention& attention,
                        const AttentionResults& results, const Tensor& grad_out,
                        const AttentionGradients& gradients) {
  check_attention_backward(op, attention, results, grad_out, gradients);
  plan(program, op, {attention, results.out, results.log_sum_exp, grad_out, gradients}, {});
}

std::string attention_backend(const Target& target, std::string_view op, const Attention& attention,
                              bool backward, bool bias_gradient) {
  check_attention(op, attention);
  AttentionPass model = AttentionPass::model(attention, backward);
  if (backward && bias_gradient) model.gradients.bias = attention.bias;
  const AttentionChoice choice = choose_attention(target, op, model);
  if (!target.cuda) return "tiled CPU kernel";
  if (choice.pipelined) return "pipelined CUDA kernel";
  return choice.graph ? "cuDNN" : format("tiled CUDA kernel ({})", choice.reason);
}

LibraryInfo cudnn_info() { return cudnn::info(); }

}  // namespace ng::ops

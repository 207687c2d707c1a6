#include "ops/attention/attention.h"

#include <cmath>
#include <utility>

#include "core/checks.h"
#include "ops/attention/attention_backends.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

void check(std::string_view op, const Attention& attention) {
  const Tensor& query = attention.query;
  const Tensor& key = attention.key;
  const Tensor& value = attention.value;
  Check(op, "query", query).present().wide().rank(4);
  Check(op, "key", key).present().dtype(query.dtype).rank(4);
  Check(op, "value", value).present().dtype(query.dtype).rank(4);
  // These name the axis and not the shape, which a front end may have permuted.
  const auto same = [&](const char* what, int axis, const char* name, const Tensor& tensor) {
    require(tensor.size(axis) == key.size(axis),
            "{}: the {} of {} is {}, but that of key is {}. Make them equal.", op, what, name,
            tensor.size(axis), key.size(axis));
  };
  same("batch size", 0, "query", query);
  same("head size", 3, "query", query);
  same("batch size", 0, "value", value);
  same("length", 1, "value", value);
  same("number of heads", 2, "value", value);
  require(key.size(2) == 0 ? query.size(2) == 0 : query.size(2) % key.size(2) == 0,
          "{}: query has {} heads and key has {}. Make the first a multiple of the second.", op,
          query.size(2), key.size(2));
  require(std::isfinite(attention.scale), "{}: the softmax scale is {}. Pass a finite number.", op,
          attention.scale);
  check_probability(op, "attention_dropout", attention.dropout);
  if (attention.dropout != 0) Check(op, "random_state", attention.random_state).present().random_state();
}

void check_results(std::string_view op, const Attention& attention, const Tensor& out,
                   const Tensor& log_sum_exp) {
  const Tensor& query = attention.query;
  Check(op, "out", out).present().dtype(query.dtype).shape(query.shape.with_last(attention.value.cols()));
  Check(op, "log_sum_exp", log_sum_exp)
      .dtype(DType::kFloat32)
      .shape({query.size(0), query.size(2), query.size(1)})
      .contiguous();
}

Arguments<AttentionParams> arguments(const AttentionPass& pass) {
  Arguments<AttentionParams> args;
  const auto bind = [&](HeadsRef& field, const Tensor& tensor) {
    if (!tensor) return;
    field = {{nullptr, tensor.stride(1), tensor.dtype}, tensor.stride(0), tensor.stride(2)};
    args.bind(field.first.data, tensor);
  };
  args->batch = pass.query.size(0);
  args->query_heads = pass.query.size(2);
  args->key_heads = pass.key.size(2);
  args->group = args->key_heads == 0 ? 0 : args->query_heads / args->key_heads;
  args->queries = pass.query.size(1);
  args->keys = pass.key.size(1);
  args->key_size = pass.key.cols();
  args->value_size = pass.value.cols();
  bind(args->query, pass.query);
  bind(args->key, pass.key);
  bind(args->value, pass.value);
  bind(args->out, pass.out);
  args.bind(args->log_sum_exp, pass.log_sum_exp);
  args->scale = pass.scale;
  args->causal = pass.mask == Mask::kCausal;
  if (pass.dropout != 0) args.bind(args->random_state, pass.random_state);
  args->rate = drop_rate(pass.dropout);
  bind(args->grad_out, pass.grad_out);
  bind(args->grad_query, pass.gradients.query);
  bind(args->grad_key, pass.gradients.key);
  bind(args->grad_value, pass.gradients.value);
  return args;
}

// Runs the chosen back end, on contiguous copies of the tensors whose layout it does not take.
void plan(Program& program, AttentionPass pass) {
  const AttentionChoice choice = choose_attention(program.target(), pass);
  const auto stand_in = [&](const Tensor& tensor) { return program.temporary(tensor.dtype, tensor.shape); };
  for (Tensor* input : pass.inputs()) {
    if (choice.takes(*input)) continue;
    const Tensor given = std::exchange(*input, stand_in(*input));
    copy(program, given, *input);
  }
  std::vector<std::pair<Tensor, Tensor>> deliveries;
  for (Tensor* output : pass.outputs()) {
    if (choice.takes(*output)) continue;
    const Tensor given = std::exchange(*output, stand_in(*output));
    deliveries.emplace_back(*output, given);
  }

  if (choice.graph) {
    cudnn::append(program, choice.graph, pass);
  } else if (program.target().cuda) {
    attention_cuda(program, pass, arguments(pass));
  } else {
    program.call(arguments(pass), pass.is_backward() ? attention_backward_cpu : attention_cpu);
  }
  for (const auto& [written, wanted] : deliveries) copy(program, written, wanted);
}

}  // namespace

void attention(Program& program, std::string_view op, const Attention& attention, const Tensor& out,
               const Tensor& log_sum_exp) {
  check(op, attention);
  check_results(op, attention, out, log_sum_exp);
  Check(op, "out", out).writable();
  plan(program, {attention, out, log_sum_exp});
}

void attention_backward(Program& program, std::string_view op, const Attention& attention, const Tensor& out,
                        const Tensor& log_sum_exp, const Tensor& grad_out,
                        const AttentionGradients& gradients) {
  check(op, attention);
  check_results(op, attention, out, log_sum_exp);
  Check(op, "log_sum_exp", log_sum_exp).present();
  Check(op, "grad_out", grad_out).present().like(out);
  Check(op, "grad_query", gradients.query).present().like(attention.query).writable();
  Check(op, "grad_key", gradients.key).present().like(attention.key).writable();
  Check(op, "grad_value", gradients.value).present().like(attention.value).writable();
  plan(program, {attention, out, log_sum_exp, grad_out, gradients});
}

std::string attention_backend(const Target& target, const Attention& attention, bool backward) {
  check("attention", attention);
  if (!target.cuda) return "tiled CPU kernel";
  const AttentionChoice choice = choose_attention(target, AttentionPass::model(attention, backward));
  return choice.graph ? "cuDNN" : format("tiled CUDA kernel ({})", choice.reason);
}

}  // namespace ng::ops

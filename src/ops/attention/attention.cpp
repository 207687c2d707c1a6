#include "ops/attention/attention.h"

#include <cmath>

#include "core/checks.h"
#include "ops/attention/attention_backends.h"
#include "ops/copy/copy.h"

namespace ng::ops {
namespace {

void check(std::string_view op, const Attention& attention, const Tensor& out, const Tensor& log_sum_exp) {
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
  Check(op, "out", out).present().dtype(query.dtype).shape(query.shape.with_last(value.cols()));
  Check(op, "log_sum_exp", log_sum_exp)
      .dtype(DType::kFloat32)
      .shape({query.size(0), query.size(2), query.size(1)})
      .contiguous();
}

void bind_heads(Arguments<AttentionParams>& args, HeadsRef& field, const Tensor& tensor) {
  field = {{nullptr, tensor.stride(1), tensor.dtype}, tensor.stride(0), tensor.stride(2)};
  args.bind(field.first.data, tensor);
}

Tensor readable(Program& program, const Tensor& tensor) {
  return tensor.has_contiguous_rows() ? tensor : dense(program, tensor);
}

Tensor writable(Program& program, const Tensor& tensor) {
  return tensor.has_contiguous_rows() ? tensor : program.temporary(tensor.dtype, tensor.shape);
}

void deliver(Program& program, const Tensor& written, const Tensor& tensor) {
  if (written.buffer != tensor.buffer) copy(program, written, tensor);
}

Arguments<AttentionParams> arguments(Program& program, const Attention& attention, const Tensor& out,
                                     const Tensor& log_sum_exp) {
  if (program.target().cuda) fail(Fault::kUnsupported, "attention: there is no CUDA kernel. Use the CPU.");
  Arguments<AttentionParams> args;
  args->batch = attention.query.size(0);
  args->query_heads = attention.query.size(2);
  args->key_heads = attention.key.size(2);
  args->group = args->key_heads == 0 ? 0 : args->query_heads / args->key_heads;
  args->queries = attention.query.size(1);
  args->keys = attention.key.size(1);
  args->key_size = attention.key.cols();
  args->value_size = attention.value.cols();
  bind_heads(args, args->query, readable(program, attention.query));
  bind_heads(args, args->key, readable(program, attention.key));
  bind_heads(args, args->value, readable(program, attention.value));
  bind_heads(args, args->out, out);
  args.bind(args->log_sum_exp, log_sum_exp);
  args->scale = attention.scale;
  args->causal = attention.mask == Mask::kCausal;
  if (attention.dropout != 0) args.bind(args->random_state, attention.random_state);
  args->rate = drop_rate(attention.dropout);
  return args;
}

}  // namespace

void attention(Program& program, std::string_view op, const Attention& attention, const Tensor& out,
               const Tensor& log_sum_exp) {
  check(op, attention, out, log_sum_exp);
  Check(op, "out", out).writable();
  const Tensor written = writable(program, out);
  program.call(arguments(program, attention, written, log_sum_exp), attention_cpu);
  deliver(program, written, out);
}

void attention_backward(Program& program, std::string_view op, const Attention& attention, const Tensor& out,
                        const Tensor& log_sum_exp, const Tensor& grad_out,
                        const AttentionGradients& gradients) {
  check(op, attention, out, log_sum_exp);
  Check(op, "log_sum_exp", log_sum_exp).present();
  Check(op, "grad_out", grad_out).present().like(out);
  Check(op, "grad_query", gradients.query).present().like(attention.query).writable();
  Check(op, "grad_key", gradients.key).present().like(attention.key).writable();
  Check(op, "grad_value", gradients.value).present().like(attention.value).writable();
  Arguments<AttentionParams> args = arguments(program, attention, readable(program, out), log_sum_exp);
  const AttentionGradients written{writable(program, gradients.query), writable(program, gradients.key),
                                   writable(program, gradients.value)};
  bind_heads(args, args->grad_out, readable(program, grad_out));
  bind_heads(args, args->grad_query, written.query);
  bind_heads(args, args->grad_key, written.key);
  bind_heads(args, args->grad_value, written.value);
  program.call(args, attention_backward_cpu);
  deliver(program, written.query, gradients.query);
  deliver(program, written.key, gradients.key);
  deliver(program, written.value, gradients.value);
}

}  // namespace ng::ops

#include "ops/fp8_attention/fp8_attention.h"

#include <utility>

#include "core/checks.h"
#include "ops/attention/attention_checks.h"
#include "ops/copy/copy.h"
#include "ops/fp8_attention/sm90.h"
#include "ops/fp8_attention/tokens.h"

namespace ng::ops {
namespace {

void check_forms(std::string_view op, std::string_view name, const Fp8Heads& heads, bool writes_codes) {
  const auto member = [&](const char* which) { return format("{}.{}", name, which); };
  Check(op, member("values"), heads.values).wide().rank(4);
  Check(op, member("codes"), heads.codes).fp8().rank(4);
  if (heads.values) Check(op, member("codes"), heads.codes).shape(heads.values.shape);
  if (heads.codes) Check(op, member("scale_inv"), heads.scale_inv).present().scalar();
  require(heads.codes || !heads.scale_inv, "{}: {} is given without {}. Pass both, or neither.", op,
          member("scale_inv"), member("codes"));

  const Quantizer& quantizer = heads.quantizer;
  if (!writes_codes) {
    return require(quantizer.scaling == Scaling::kNone,
                   "{}: {} is given, but this call writes no {}. Leave it out.", op, member("quantizer"),
                   member("codes"));
  }
  require(quantizer.scaling == Scaling::kDelayed || quantizer.scaling == Scaling::kCurrent,
          "{}: {} is to be written, and {} {}. Pass one with delayed or current scaling.", op,
          member("codes"), member("quantizer"),
          quantizer.scaling == Scaling::kNone ? "is missing" : "scales by blocks");
  Check(op, member("codes"), heads.codes).writable();
  if (quantizer.scaling == Scaling::kDelayed)
    Check(op, member("quantizer.scale"), quantizer.scale).present().scalar();
  Check(op, member("quantizer.amax"), quantizer.amax).scalar();
}

void check_input(std::string_view op, std::string_view name, const Fp8Heads& heads) {
  Check(op, format("{}.codes", name), heads.codes).present();
  check_forms(op, name, heads, static_cast<bool>(heads.values));
}

// What a tensor looks like once it is widened. It has no memory.
Tensor as_if_widened(const Tensor& tensor, DType dtype) {
  return Tensor::stand_in(dtype, tensor.shape, tensor.buffer);
}

// Checks the inputs' forms, and returns the ordinary attention that they stand for.
Attention meaning_of(std::string_view op, const Fp8Attention& attention) {
  check_input(op, "query", attention.query);
  check_input(op, "key", attention.key);
  check_input(op, "value", attention.value);
  Attention result = attention.options;
  result.query = as_if_widened(attention.query.codes, attention.dtype);
  result.key = as_if_widened(attention.key.codes, attention.dtype);
  result.value = as_if_widened(attention.value.codes, attention.dtype);
  return result;
}

// The same for `out`.
Tensor meaning_of(std::string_view op, const Fp8Heads& out, DType dtype, bool written) {
  require(out.values || out.codes, "{}: out has neither values nor codes. Pass one, or both.", op);
  check_forms(op, "out", out, written && out.codes);
  return out.values ? out.values : as_if_widened(out.codes, dtype);
}

Fp8Pass pass_of(const Fp8Attention& attention) {
  Fp8Pass pass{
      {attention.options}, attention.query.scale_inv, attention.key.scale_inv, attention.value.scale_inv};
  pass.query = attention.query.codes;
  pass.key = attention.key.codes;
  pass.value = attention.value.codes;
  return pass;
}

void write_codes(Program& program, const Fp8Heads& heads, const Tensor& real_rows) {
  Quantizer quantizer = heads.quantizer;
  quantizer.format = heads.codes.dtype;
  const Producer producer = tokens(program, heads.values, heads.values.dtype, {.real_rows = real_rows});
  write_tokens(program, heads.codes, [&](const Tensor& matrix) {
    write(program, producer, quantizer,
          {.rowwise = matrix, .scale = heads.scale, .scale_inv = heads.scale_inv});
  });
}

void quantize_inputs(Program& program, const Fp8Attention& attention, const Fp8Heads& grad_out) {
  RealRows real_rows(program, pass_of(attention));
  for (auto [heads, side] : {std::pair(attention.query, SideOf::kQueries),
                             {attention.key, SideOf::kKeys},
                             {attention.value, SideOf::kKeys},
                             {grad_out, SideOf::kQueries}}) {
    heads.quantizer.power_of_two = true;
    if (heads.values) write_codes(program, heads, real_rows.of(side));
  }
}

Tensor widen(Program& program, const Fp8Heads& heads, DType dtype) {
  return materialize(program, tokens(program, heads.codes, dtype, {.factor = heads.scale_inv}))
      .view(heads.codes.shape);
}

Attention widen(Program& program, const Fp8Attention& attention) {
  Attention result = attention.options;
  result.query = widen(program, attention.query, attention.dtype);
  result.key = widen(program, attention.key, attention.dtype);
  result.value = widen(program, attention.value, attention.dtype);
  return result;
}

}  // namespace

void fp8_attention(Program& program, std::string_view op, const Fp8Attention& attention,
                   const Fp8AttentionResults& results) {
  Fp8Heads out = results.out;
  const Attention meaning = meaning_of(op, attention);
  check_attention_forward(
      op, meaning, {meaning_of(op, out, attention.dtype, true), results.log_sum_exp, results.max_logit});
  quantize_inputs(program, attention, {});

  Fp8Pass pass = pass_of(attention);
  pass.log_sum_exp = results.log_sum_exp;
  const bool native = sm90_objection(program.target(), pass) == nullptr;
  if (native && !out.values && out.quantizer.scaling == Scaling::kDelayed) {
    pass.out = out.codes;
    pass.out_scale_inv = out.scale_inv;
    pass.out_scale = out.scale;
    pass.out_quantizer = out.quantizer;
    return fp8_attention_sm90(program, pass, results.max_logit);
  }
  if (!out.values) out.values = program.temporary(attention.dtype, out.codes.shape);
  if (native) {
    pass.out = out.values;
    fp8_attention_sm90(program, pass, results.max_logit);
  } else {
    ops::attention(program, op, widen(program, attention),
                   {out.values, results.log_sum_exp, results.max_logit});
  }
  if (out.codes) write_codes(program, out, {});
}

void fp8_attention_backward(Program& program, std::string_view op, const Fp8Attention& attention,
                            const Fp8AttentionResults& results, const Fp8Heads& grad_out,
                            const AttentionGradients& gradients) {
  const Fp8Heads& out = results.out;
  const DType dtype = attention.dtype;
  const Attention meaning = meaning_of(op, attention);
  const bool is_wide = attention.wide_backward;
  if (!is_wide) check_input(op, "grad_out", grad_out);
  Check(op, "grad_query", gradients.query).present().wide();
  Check(op, "grad_key", gradients.key).dtype(gradients.query.dtype);
  Check(op, "grad_value", gradients.value).dtype(gradients.query.dtype);
  AttentionGradients wide = gradients;
  const auto of_heads = {&AttentionGradients::query, &AttentionGradients::key, &AttentionGradients::value};
  for (const auto member : of_heads) (wide.*member).dtype = dtype;
  check_attention_backward(op, meaning, {meaning_of(op, out, dtype, false), results.log_sum_exp},
                           is_wide ? grad_out.values : as_if_widened(grad_out.codes, dtype), wide);
  quantize_inputs(program, attention, is_wide ? Fp8Heads{} : grad_out);

  Fp8Pass pass = pass_of(attention);
  pass.out = out.values ? out.values : out.codes;
  if (!out.values) pass.out_scale_inv = out.scale_inv;
  pass.log_sum_exp = results.log_sum_exp;
  pass.grad_out = grad_out.codes;
  pass.grad_out_scale_inv = grad_out.scale_inv;
  pass.gradients = gradients;
  if (!is_wide && sm90_objection(program.target(), pass) == nullptr)
    return fp8_attention_sm90(program, pass, {});

  const bool converts = gradients.query.dtype != dtype;
  for (const auto member : of_heads) {
    if (converts) wide.*member = program.temporary(dtype, (wide.*member).shape);
  }
  const Attention widened = widen(program, attention);
  const Tensor out_values = out.values ? out.values : widen(program, out, dtype);
  attention_backward(program, op, widened, {out_values, results.log_sum_exp},
                     is_wide ? grad_out.values : widen(program, grad_out, dtype), wide);
  for (const auto member : of_heads) {
    if (converts) copy(program, wide.*member, gradients.*member);
  }
}

std::string fp8_attention_backend(const Target& target, std::string_view op, const Fp8Attention& attention,
                                  bool backward, bool bias_gradient, bool sink_gradient) {
  const Attention meaning = meaning_of(op, attention);
  check_attention(op, meaning);
  Fp8Pass pass = pass_of(attention);
  if (backward && sink_gradient) pass.gradients.sink_logits = pass.sink_logits;
  const char* objection =
      backward && attention.wide_backward ? "fp8_backward is False" : sm90_objection(target, pass);
  if (objection == nullptr) return "FP8 tensor cores";
  return format("{} on widened codes: {}", attention_backend(target, op, meaning, backward, bias_gradient),
                objection);
}

}  // namespace ng::ops

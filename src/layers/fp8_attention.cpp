#include "layers/fp8_attention.h"

#include "ops/fp8_attention/tokens.h"
#include "ops/quantize/dequantize.h"

namespace ng::layers {
namespace {

constexpr int64_t kGradOutSlot = 3;  // As in Transformer Engine.

ops::Fp8Heads to_be_quantized(Program& program, const Tensor& values, const ops::Quantizer& quantizer) {
  return {values, quantizer, program.temporary(quantizer.format, values.shape),
          program.temporary(DType::kFloat32, {1})};
}

// What a later pass reads of it.
void keep(Program& program, ops::Fp8Heads& heads) {
  if (heads.codes) heads = {.codes = heads.codes, .scale_inv = heads.scale_inv};
  for (const Tensor& tensor : {heads.values, heads.codes, heads.scale_inv}) program.keep(tensor);
}

}  // namespace

ops::Quantizer Fp8Attention::quantizer(const Pass& pass, Slot slot) const {
  ops::Quantizer result =
      with_state(pass.op, options_.input, options_.state, options_.fuses && slot < kValue ? kValue : slot);
  result.power_of_two |= slot != kOut;  // As the op does to those that it quantizes itself.
  return result;
}

ops::Quantizer Fp8Attention::grad_quantizer(const Pass& pass, std::span<const ops::ScaleState> states) const {
  ensure(options_.state_index < std::ssize(states), "backward is given each attention's state");
  const ops::ScaleState state = options_.state_index < 0 ? ops::ScaleState{} : states[options_.state_index];
  return with_state(pass.op, options_.grad_output, state, kGradOutSlot);
}

void Fp8Attention::calibrate(Pass& pass, const ops::Attention& problem, const Tensor& out) const {
  ops::RealRows real_rows(pass.program, {problem});
  const auto record = [&](Slot slot, const Tensor& values, ops::SideOf side) {
    ops::Quantizer measure = quantizer(pass, slot);
    if (options_.fuses && slot < kValue) measure.scaling = ops::Scaling::kDelayed;  // That raises the amax.
    ops::write(pass.program, ops::tokens(pass.program, values, values.dtype, {real_rows.of(side)}), measure,
               {});
  };
  record(kValue, problem.value, ops::SideOf::kKeys);
  record(kKey, problem.key, ops::SideOf::kKeys);
  record(kQuery, problem.query, ops::SideOf::kQueries);
  record(kOut, out, ops::SideOf::kQueries);
}

void Fp8Attention::forward(Pass& pass, const ops::Attention& problem, const std::array<Tensor, 3>& scales_inv,
                           const Output& output) {
  Program& program = pass.program;
  const auto input = [&](Slot slot, const Tensor& heads) {
    if (scales_inv[slot]) return ops::Fp8Heads{.codes = heads, .scale_inv = scales_inv[slot]};
    return to_be_quantized(program, heads, quantizer(pass, slot));
  };
  attention_ = {problem,
                input(kQuery, problem.query),
                input(kKey, problem.key),
                input(kValue, problem.value),
                output.values.dtype,
                !options_.quantizes_gradient()};
  sinks_want_gradient_ = pass.wants_gradient(problem.sink_logits);
  attend(pass, output);
}

void Fp8Attention::keep_inputs(Program& program) {
  for (ops::Fp8Heads* heads : {&attention_.query, &attention_.key, &attention_.value}) keep(program, *heads);
}

void Fp8Attention::keep_output(Program& program) { keep(program, results_.out); }

void Fp8Attention::attend(Pass& pass, const Output& output) {
  results_ = {{output.as_heads(output.values)}, output.log_sum_exp, output.max_logit};
  if (output.codes) return write_codes(pass, output, *output.codes);
  ops::fp8_attention(pass.program, pass.op, attention_, results_);
}

void Fp8Attention::write_codes(Pass& pass, const Output& output, const QuantizerTarget& target) {
  Program& program = pass.program;
  const auto& [quantizer, quantized] = target;
  const ops::Operand& rowwise = quantized.rowwise;
  const ops::Fp8Heads codes{{}, quantizer, output.as_heads(rowwise.data), rowwise.scale_inv, quantized.scale};
  // A scale that is known in advance lets attention write the codes itself, unless their rows need padding.
  const bool direct = quantizer.scaling == ops::Scaling::kDelayed && rowwise.length() % ops::kFp8Padding == 0;
  if (direct) results_.out = codes;
  ops::fp8_attention(program, pass.op, attention_, results_);
  results_.out = {.codes = codes.codes, .scale_inv = codes.scale_inv};
  if (!direct)
    return ops::quantize_into(program, ops::identity(program, output.values), quantizer, quantized);
  if (!quantized.columnwise) return;
  ops::write(program, ops::dequantize(program, pass.op, rowwise, DType::kFloat32),
             ops::repeating(quantizer, quantized),
             {.columnwise = quantized.columnwise.data, .padded = quantized.columnwise.padded});
}

void Fp8Attention::backward(Pass& pass, const Tensor& grad_out, const ops::AttentionGradients& gradients,
                            std::span<const ops::ScaleState> states) const {
  const ops::Fp8Heads upstream = options_.quantizes_gradient()
                                     ? to_be_quantized(pass.program, grad_out, grad_quantizer(pass, states))
                                     : ops::Fp8Heads{grad_out};
  ops::fp8_attention_backward(pass.program, pass.op, attention_, results_, upstream, gradients);
}

std::string Fp8Attention::backend(const Target& target, std::string_view op, bool backward,
                                  bool bias_gradient) const {
  return ops::fp8_attention_backend(target, op, attention_, backward, bias_gradient, sinks_want_gradient_);
}

}  // namespace ng::layers

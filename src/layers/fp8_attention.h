// Attention's core under a recipe with fp8_dpa or fp8_mha: which state each tensor's scale comes from, and
// what is kept for backward. That is the codes of query, key and value, and `out` in the form that it leaves
// in.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "layers/linear.h"
#include "ops/fp8_attention/fp8_attention.h"

namespace ng::layers {

struct Fp8AttentionOptions {
  // Per-tensor scaling, without state. Under calibration they quantize nothing.
  ops::Quantizer input;
  ops::Quantizer grad_output;
  // fp8_mha: a projection's heads are quantized together by the kernel that rotates them, and `out` as the
  // next product reads it.
  bool fuses = false;
  ops::ScaleState state;     // Delayed scaling's, also given for calibration.
  int64_t state_index = -1;  // In BackwardArguments::attention_states, if it has one there.

  bool quantizes() const { return input.scaling != ops::Scaling::kNone; }
  bool quantizes_gradient() const { return grad_output.scaling != ops::Scaling::kNone; }
};

class Fp8Attention {
 public:
  // In the forward state. The last two are where Transformer Engine has QKV's one scale, and out's.
  enum Slot : uint8_t { kQuery, kKey, kValue, kOut };

  explicit Fp8Attention(Fp8AttentionOptions options) : options_(std::move(options)) {}

  // With its state. If the stage fuses, query and key share the value's.
  ops::Quantizer quantizer(const Pass& pass, Slot slot) const;
  ops::Quantizer grad_quantizer(const Pass& pass, std::span<const ops::ScaleState> states) const;
  // Records the amaxes of a pass that has run unquantized.
  void calibrate(Pass& pass, const ops::Attention& problem, const Tensor& out) const;

  // Where `out` goes.
  struct Output {
    Tensor values;  // A matrix of tokens. It may stay unwritten if there are codes.
    std::optional<QuantizerTarget> codes;
    std::function<Tensor(const Tensor&)> as_heads;  // Views such a matrix as the op wants it.
    Tensor log_sum_exp;                             // For backward.
    Tensor max_logit;
  };
  // Those of the problem's query, key and value that have a scale_inv are codes already.
  void forward(Pass& pass, const ops::Attention& problem, const std::array<Tensor, 3>& scales_inv,
               const Output& output);
  // Preserve what backward() reads: the codes of query, key and value, and `out`.
  void keep_inputs(Program& program);
  void keep_output(Program& program);
  // In a later pass, from the inputs that were kept.
  void repeat(Pass& pass, const Output& output) { attend(pass, output); }
  void backward(Pass& pass, const Tensor& grad_out, const ops::AttentionGradients& gradients,
                std::span<const ops::ScaleState> states) const;

  std::string backend(const Target& target, std::string_view op, bool backward, bool bias_gradient) const;

 private:
  void attend(Pass& pass, const Output& output);
  void write_codes(Pass& pass, const Output& output, const QuantizerTarget& target);

  Fp8AttentionOptions options_;
  ops::Fp8Attention attention_;
  ops::Fp8AttentionResults results_;
  bool sinks_want_gradient_ = false;
};

}  // namespace ng::layers

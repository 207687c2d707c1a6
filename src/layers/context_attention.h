// Attention's core under context parallelism: quantize, trade heads, attend across ranks, and trade back.
//
// It keeps what its kernels read, so backward trades only gradients. FP8 attention gives all ranks one scale
// for each tensor, and sends the codes.
#pragma once

#include <optional>
#include <utility>

#include "layers/attender.h"
#include "layers/context.h"
#include "layers/fp8_attention.h"

namespace ng::layers {

class ContextAttention {
 public:
  ContextAttention(Context context, std::optional<Fp8AttentionOptions> fp8)
      : context_(std::move(context)), fp8_(std::move(fp8)) {}

  // The problem is as in ops/context/parts.h, and the other arguments are those of Fp8Attention. The largest
  // scores are those of all ranks.
  void forward(Pass& pass, const ops::Attention& problem, const std::array<Tensor, 3>& scales_inv,
               const Fp8Attention::Output& output);
  // The caller keeps the problem's options.
  void keep_inputs(Program& program) const;
  void keep_output(Program& program) const;
  // In a later pass, from the inputs that were kept.
  void repeat(Pass& pass, const Fp8Attention::Output& output) { attend(pass.program, output, false); }
  // The gradients of the bias and the sinks are this rank's terms.
  void backward(Pass& pass, const Tensor& grad_out, const ops::AttentionGradients& gradients,
                std::span<const ops::ScaleState> states) const;

  // That of the first part.
  std::string backend(const Target& target, bool backward, bool bias_gradient) const;

 private:
  void check(Pass& pass) const;
  void quantize(Pass& pass, const Fp8Attention& fp8);
  // Replaces `heads` with its codes, and returns their scale_inv.
  Tensor encode(Program& program, Tensor& heads, ops::Quantizer quantizer, const Tensor& real_rows) const;
  void take_own_heads(Program& program);
  Tensor own_heads(const Tensor& per_head) const;
  void attend(Program& program, const Fp8Attention::Output& output, bool reports);
  void report_max_logit(Program& program, const Tensor& max_logit) const;

  Context context_;
  std::optional<Fp8AttentionOptions> fp8_;
  Attender attender_;
  ops::Attention given_;
  ops::Attention problem_;         // With the heads that this rank attends with,
  ops::AttentionResults results_;  // and their results.
  ops::Attention first_part_;
  bool sinks_want_gradient_ = false;
};

}  // namespace ng::layers

// Calls attention's kernels on a problem whose query, key and value are wide, or else are all FP8 codes.
#pragma once

#include <array>
#include <string>

#include "ops/fp8_attention/fp8_attention.h"

namespace ng::layers {

struct Attender {
  std::string op;
  DType dtype = DType::kFloat32;     // Of the output and the gradients.
  std::array<Tensor, 3> scales_inv;  // For codes.
  bool wide_backward = false;        // The gradient comes as values, even so.
  Tensor grad_scale_inv;

  void forward(Program& program, const ops::Attention& problem, const ops::AttentionResults& results) const {
    if (!is_fp8(problem.query.dtype)) return ops::attention(program, op, problem, results);
    ops::fp8_attention(program, op, on_codes(problem),
                       {{results.out}, results.log_sum_exp, results.max_logit});
  }

  void backward(Program& program, const ops::Attention& problem, const ops::AttentionResults& results,
                const Tensor& grad_out, const ops::AttentionGradients& gradients) const {
    if (!is_fp8(problem.query.dtype))
      return ops::attention_backward(program, op, problem, results, grad_out, gradients);
    const auto upstream = wide_backward ? ops::Fp8Heads{grad_out}
                                        : ops::Fp8Heads{.codes = grad_out, .scale_inv = grad_scale_inv};
    ops::fp8_attention_backward(program, op, on_codes(problem), {{results.out}, results.log_sum_exp},
                                upstream, gradients);
  }

  std::string backend(const Target& target, const ops::Attention& problem, bool backward, bool bias_gradient,
                      bool sink_gradient) const {
    if (!is_fp8(problem.query.dtype))
      return ops::attention_backend(target, op, problem, backward, bias_gradient);
    return ops::fp8_attention_backend(target, op, on_codes(problem), backward, bias_gradient, sink_gradient);
  }

 private:
  ops::Fp8Attention on_codes(const ops::Attention& problem) const {
    return {problem,
            {.codes = problem.query, .scale_inv = scales_inv[0]},
            {.codes = problem.key, .scale_inv = scales_inv[1]},
            {.codes = problem.value, .scale_inv = scales_inv[2]},
            dtype,
            wide_backward};
  }
};

}  // namespace ng::layers

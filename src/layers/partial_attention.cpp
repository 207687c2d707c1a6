#include "layers/partial_attention.h"

#include "ops/attention/merge.h"

namespace ng::layers {

void plan_partial_attention(Pass& pass, const ops::Attention& part, const Tensor& skipped,
                            const ops::AttentionResults& total) {
  Program& program = pass.program;
  const ops::AttentionResults own{program.temporary(part.query.dtype, total.out.shape),
                                  program.temporary(DType::kFloat32, total.log_sum_exp.shape)};
  ops::attention(program, pass.op, part, own);
  ops::merge_attention(program, pass.op, own, skipped, total);
}

void plan_partial_attention_gradients(Pass& pass, const ops::Attention& part,
                                      const ops::AttentionResults& total, const Tensor& grad_out) {
  const auto result_like = [&](const Tensor& input) {
    if (!input) return Tensor{};
    Tensor gradient = pass.program.temporary(input.dtype, input.shape);
    pass.add_result(gradient);
    return gradient;
  };
  const ops::AttentionGradients gradients{.query = result_like(part.query),
                                          .key = result_like(part.key),
                                          .value = result_like(part.value),
                                          .bias = result_like(part.bias),
                                          .sink_logits = result_like(part.sink_logits)};
  ops::attention_backward(pass.program, pass.op, part, total, grad_out, gradients);
}

}  // namespace ng::layers

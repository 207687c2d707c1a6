#include "ops/norm/norm.h"

#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Norm read_norm(Call& call, bool rms, const DLTensor* gamma, const ng_norm_options* options) {
  const auto given = call.read_optional("options", options);
  return {.rms = rms,
          .gamma = call.input("gamma", gamma),
          .zero_centered = call.flag("options.zero_centered_gamma", given.zero_centered_gamma),
          .sm_margin = given.sm_margin};
}

void forward(Call& call, bool rms, const DLTensor* x, const DLTensor* gamma, const DLTensor* beta,
             double epsilon, const ng_norm_options* options, const ng_output* y, const DLTensor* mean,
             const DLTensor* inverse_deviation) {
  const Tensor input = call.input("x", x);
  Check(call.op(), "x", input).min_rank(1);
  ops::Norm norm = read_norm(call, rms, gamma, options);
  norm.beta = call.optional_input("beta", beta);
  norm.epsilon = static_cast<float>(epsilon);
  auto statistics = ops::NormStatistics::allocate(call.program(), norm, input.rows());
  if (mean != nullptr) statistics.mean = call.output("mean", mean);
  if (inverse_deviation != nullptr) {
    statistics.inverse_deviation = call.output("inverse_deviation", inverse_deviation);
  }
  write_output(call, ops::normalize(call.program(), call.op(), norm, input, statistics), input.shape, "y", y);
}

void backward(Call& call, bool rms, const DLTensor* grad_y, const DLTensor* grad_residual, const DLTensor* x,
              const DLTensor* gamma, const DLTensor* mean, const DLTensor* inverse_deviation,
              const ng_norm_options* options, const DLTensor* grad_x, const DLTensor* grad_gamma,
              const DLTensor* grad_beta) {
  const Tensor input = call.input("x", x);
  const Tensor gradient = call.input("grad_y", grad_y);
  const Tensor residual = call.optional_input("grad_residual", grad_residual);
  const ops::Norm norm = read_norm(call, rms, gamma, options);
  const ops::NormStatistics statistics{rms ? Tensor{} : call.input("mean", mean),
                                       call.input("inverse_deviation", inverse_deviation)};
  const ops::NormGradients gradients{call.optional_output("grad_x", grad_x),
                                     call.optional_output("grad_gamma", grad_gamma),
                                     call.optional_output("grad_beta", grad_beta)};
  ops::normalize_backward(call.program(), call.op(), norm, input, statistics, gradient, residual, gradients);
}

}  // namespace

ng_status ng_layer_norm(const DLTensor* x, const DLTensor* gamma, const DLTensor* beta, double epsilon,
                        const ng_norm_options* options, const ng_output* y, const DLTensor* mean,
                        const DLTensor* inverse_deviation, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    forward(call, false, x, gamma, beta, epsilon, options, y, mean, inverse_deviation);
  });
}

ng_status ng_rms_norm(const DLTensor* x, const DLTensor* gamma, double epsilon,
                      const ng_norm_options* options, const ng_output* y, const DLTensor* inverse_deviation,
                      ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    forward(call, true, x, gamma, nullptr, epsilon, options, y, nullptr, inverse_deviation);
  });
}

ng_status ng_layer_norm_backward(const DLTensor* grad_y, const DLTensor* grad_residual, const DLTensor* x,
                                 const DLTensor* gamma, const DLTensor* mean,
                                 const DLTensor* inverse_deviation, const ng_norm_options* options,
                                 const DLTensor* grad_x, const DLTensor* grad_gamma,
                                 const DLTensor* grad_beta, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    backward(call, false, grad_y, grad_residual, x, gamma, mean, inverse_deviation, options, grad_x,
             grad_gamma, grad_beta);
  });
}

ng_status ng_rms_norm_backward(const DLTensor* grad_y, const DLTensor* grad_residual, const DLTensor* x,
                               const DLTensor* gamma, const DLTensor* inverse_deviation,
                               const ng_norm_options* options, const DLTensor* grad_x,
                               const DLTensor* grad_gamma, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    backward(call, true, grad_y, grad_residual, x, gamma, nullptr, inverse_deviation, options, grad_x,
             grad_gamma, nullptr);
  });
}

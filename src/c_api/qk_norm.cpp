#include "ops/qk_norm/qk_norm.h"

#include "c_api/rope.h"
#include "ops/qk_norm/l2_norm.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::QkNormParameters read_tensors(Call& call, const std::string& name, const ng_qk_norm_tensors* tensors,
                                   Tensor (Call::*declare)(std::string_view, const DLTensor*)) {
  const auto given = call.read_optional(name, tensors);
  return {(call.*declare)(name + ".query_gamma", given.query_gamma),
          (call.*declare)(name + ".query_beta", given.query_beta),
          (call.*declare)(name + ".key_gamma", given.key_gamma),
          (call.*declare)(name + ".key_beta", given.key_beta)};
}

struct Problem {
  ops::QkNorm norm;
  ops::Rope rope;
};

Problem read_problem(Call& call, const Tensor& x, const DLTensor* angles, double epsilon,
                     const ng_qk_norm_options* options) {
  const auto given = call.read_optional("options", options);
  const int32_t norm = call.choice("options.norm", given.norm, "NG_QK_NORM_", NG_QK_NORM_LAYER);
  Problem problem{
      {static_cast<ops::HeadNorm>(norm + 1),
       read_tensors(call, "options.parameters", given.parameters, &Call::optional_input),
       static_cast<float>(epsilon), call.flag("options.zero_centered_gamma", given.zero_centered_gamma),
       call.flag("options.before_rope", given.before_rope)},
      read_rope(call, angles, "options.rope", given.rope)};
  ops::check_heads(call.op(), problem.rope, "x", x);
  const ops::QkNormParameters& parameters = problem.norm.parameters;
  require(problem.rope.kv_heads != 0 || !(parameters.key_gamma || parameters.key_beta),
          "{}: options.parameters has some for keys, but kv_heads is 0, so x holds none. Pass NULL, or set "
          "kv_heads.",
          call.op());
  return problem;
}

}  // namespace

ng_status ng_qk_norm(const DLTensor* x, const DLTensor* angles, double epsilon,
                     const ng_qk_norm_options* options, const DLTensor* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const auto [norm, rope] = read_problem(call, input, angles, epsilon, options);
    const Tensor output = call.output("y", y);
    Check(call.op(), "y", output).like(input).writable();
    ops::normalize_heads(call.program(), call.op(), norm, rope, input,
                         ops::SortedHeads::of(output, rope.kv_heads));
  });
}

ng_status ng_qk_norm_backward(const DLTensor* grad_y, const DLTensor* x, const DLTensor* angles,
                              double epsilon, const ng_qk_norm_options* options, const DLTensor* grad_x,
                              const ng_qk_norm_tensors* grad_parameters, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const Tensor gradient = call.input("grad_y", grad_y);
    const auto [norm, rope] = read_problem(call, input, angles, epsilon, options);
    Check(call.op(), "grad_y", gradient).like(input);
    const Tensor output = call.output("grad_x", grad_x);
    ops::normalize_heads_backward(
        call.program(), call.op(), norm, rope, input, ops::SortedHeads::of(gradient, rope.kv_heads), output,
        read_tensors(call, "grad_parameters", grad_parameters, &Call::optional_output));
  });
}

ng_status ng_l2_norm(const DLTensor* x, double epsilon, const DLTensor* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    ops::l2_normalize(call.program(), call.op(), static_cast<float>(epsilon), input, call.output("y", y));
  });
}

ng_status ng_l2_norm_backward(const DLTensor* grad_y, const DLTensor* x, double epsilon,
                              const DLTensor* grad_x, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const Tensor gradient = call.input("grad_y", grad_y);
    ops::l2_normalize_backward(call.program(), call.op(), static_cast<float>(epsilon), input, gradient,
                               call.output("grad_x", grad_x));
  });
}

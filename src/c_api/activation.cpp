#include "ops/activation/activation.h"

#include <array>

#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Activation read_activation(const Call& call, ng_activation activation,
                                const ng_activation_options* options) {
  // In the order of NG_ACTIVATION_*.
  constexpr std::array kNames{"gelu",  "geglu",  "qgelu", "qgeglu", "relu",          "reglu",
                              "srelu", "sreglu", "silu",  "swiglu", "clamped_swiglu"};
  const char* name =
      kNames.at(call.choice("activation", activation, "NG_ACTIVATION_", NG_ACTIVATION_CLAMPED_SWIGLU));
  const auto given = call.read_optional("options", options);
  require(activation == NG_ACTIVATION_CLAMPED_SWIGLU || (given.limit == 0 && given.alpha == 0),
          "{}: options has limit {} and alpha {}, but {} uses neither. Leave them zero.", call.op(),
          given.limit, given.alpha, name);
  auto result = ops::Activation::named(call.op(), name);
  if (given.limit != 0) result.limit = static_cast<float>(given.limit);
  if (given.alpha != 0) result.alpha = static_cast<float>(given.alpha);
  return result;
}

}  // namespace

ng_status ng_activate(const DLTensor* x, ng_activation activation, const ng_activation_options* options,
                      const ng_output* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const ops::Producer values =
        ops::activate(call.program(), call.op(), read_activation(call, activation, options), input);
    write_output(call, values, input.shape.with_last(values.cols), "y", y);
  });
}

ng_status ng_activate_backward(const DLTensor* grad_y, const DLTensor* x, ng_activation activation,
                               const ng_activation_options* options, const ng_output* grad_x,
                               ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const Tensor gradient = call.input("grad_y", grad_y);
    const ops::Producer values = ops::activate_backward(
        call.program(), call.op(), read_activation(call, activation, options), input, gradient);
    write_output(call, values, input.shape, "grad_x", grad_x);
  });
}

#include "narrowgauge/conv.h"

#include "c_api/filter.h"
#include "ops/conv/any_width.h"
#include "ops/conv/b2b.h"
#include "ops/conv/update.h"

using namespace ng;
using namespace ng::c_api;

namespace {

template <class Options>
bool wants_silu(const Call& call, const Options& options) {
  call.require_unused(options.reserved);
  return call.choice("options.activation", options.activation, "NG_CONV_ACTIVATION_",
                     NG_CONV_ACTIVATION_SILU) == NG_CONV_ACTIVATION_SILU;
}

ops::Conv read_conv(Call& call, const ng_conv_tensors* inputs, ng_tap_order tap_order,
                    const ng_conv_options* options) {
  const auto given = call.read("inputs", inputs);
  const auto chosen = call.read_optional("options", options);
  return {call.input("x", given.x),
          ops::in_fir_order(call.input("weight", given.weight), read_tap_order(call, tap_order)),
          call.optional_input("bias", given.bias),
          call.optional_input("initial_state", given.initial_state),
          call.optional_input("seq_idx", chosen.seq_idx),
          call.optional_input("cu_seqlens", chosen.cu_seqlens),
          wants_silu(call, chosen)};
}

ops::Conv read_bare_conv(Call& call, const ng_conv_tensors* inputs, ng_tap_order tap_order) {
  ops::Conv conv = read_conv(call, inputs, tap_order, nullptr);
  require(!conv.bias, "{}: bias is given, but this entry has none. Call ng_causal_conv1d.", call.op());
  return conv;
}

ops::ConvGradients read_gradients(Call& call, const ng_conv_tensors* gradients, ng_tap_order tap_order) {
  const auto given = call.read("gradients", gradients);
  return {
      call.optional_output("grad_x", given.x),
      ops::in_fir_order(call.optional_output("grad_weight", given.weight), read_tap_order(call, tap_order)),
      call.optional_output("grad_bias", given.bias),
      call.optional_output("grad_initial_state", given.initial_state)};
}

ops::B2bConv read_b2b(Call& call, const ng_b2b_tensors* inputs, ng_tap_order tap_order) {
  const auto given = call.read("inputs", inputs);
  const ops::TapOrder order = read_tap_order(call, tap_order);
  return {call.input("x", given.x),
          ops::in_fir_order(call.input("projection_weight", given.projection_weight), order),
          ops::in_fir_order(call.input("mixer_weight", given.mixer_weight), order),
          call.optional_input("skip", given.skip), call.optional_input("initial_state", given.initial_state)};
}

ops::B2bConv read_gradients(Call& call, const ng_b2b_tensors* gradients, ng_tap_order tap_order) {
  const auto given = call.read("gradients", gradients);
  const ops::TapOrder order = read_tap_order(call, tap_order);
  return {call.optional_output("grad_x", given.x),
          ops::in_fir_order(call.optional_output("grad_projection_weight", given.projection_weight), order),
          ops::in_fir_order(call.optional_output("grad_mixer_weight", given.mixer_weight), order),
          call.optional_output("grad_skip", given.skip),
          call.optional_output("grad_initial_state", given.initial_state)};
}

template <class Op, class Problem>
void forward(Call& call, Op op, const Problem& problem, const DLTensor* y, const DLTensor* final_state) {
  const Tensor result = call.output("y", y);
  op(call.program(), call.op(), problem, result, call.optional_output("final_state", final_state));
}

template <class Op, class Problem, class Tensors>
void backward(Call& call, Op op, const Problem& problem, const DLTensor* grad_y,
              const DLTensor* grad_final_state, const Tensors* gradients, ng_tap_order tap_order) {
  const Tensor incoming = call.input("grad_y", grad_y);
  const Tensor incoming_state = call.optional_input("grad_final_state", grad_final_state);
  op(call.program(), call.op(), problem, incoming, incoming_state,
     read_gradients(call, gradients, tap_order));
}

}  // namespace

ng_status ng_causal_conv1d(const ng_conv_tensors* inputs, ng_tap_order tap_order,
                           const ng_conv_options* options, const DLTensor* y, const DLTensor* final_state,
                           ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    forward(call, ops::causal_conv1d, read_conv(call, inputs, tap_order, options), y, final_state);
  });
}

ng_status ng_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* grad_final_state,
                                    const ng_conv_tensors* inputs, ng_tap_order tap_order,
                                    const ng_conv_options* options, const ng_conv_tensors* gradients,
                                    ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    backward(call, ops::causal_conv1d_backward, read_conv(call, inputs, tap_order, options), grad_y,
             grad_final_state, gradients, tap_order);
  });
}

ng_status ng_causal_conv(const ng_conv_tensors* inputs, ng_tap_order tap_order, const DLTensor* y,
                         const DLTensor* final_state, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    forward(call, ops::causal_conv, read_bare_conv(call, inputs, tap_order), y, final_state);
  });
}

ng_status ng_causal_conv_backward(const DLTensor* grad_y, const DLTensor* grad_final_state,
                                  const ng_conv_tensors* inputs, ng_tap_order tap_order,
                                  const ng_conv_tensors* gradients, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    backward(call, ops::causal_conv_backward, read_bare_conv(call, inputs, tap_order), grad_y,
             grad_final_state, gradients, tap_order);
  });
}

ng_status ng_causal_conv1d_update(const DLTensor* x, const DLTensor* state, const DLTensor* weight,
                                  ng_tap_order tap_order, const ng_conv_update_options* options,
                                  const DLTensor* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const auto given = call.read_optional("options", options);
    const ops::ConvUpdate update{
        call.input("x", x),
        call.output("state", state),
        ops::in_fir_order(call.input("weight", weight), read_tap_order(call, tap_order)),
        call.optional_input("bias", given.bias),
        call.optional_input("positions", given.positions),
        call.optional_input("state_indices", given.state_indices),
        wants_silu(call, given)};
    ops::causal_conv1d_update(call.program(), call.op(), update, call.output("y", y));
  });
}

ng_status ng_b2b_causal_conv1d(const ng_b2b_tensors* inputs, ng_tap_order tap_order, const DLTensor* y,
                               const DLTensor* final_state, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    forward(call, ops::b2b_conv, read_b2b(call, inputs, tap_order), y, final_state);
  });
}

ng_status ng_b2b_causal_conv1d_backward(const DLTensor* grad_y, const DLTensor* grad_final_state,
                                        const ng_b2b_tensors* inputs, ng_tap_order tap_order,
                                        const ng_b2b_tensors* gradients, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    backward(call, ops::b2b_conv_backward, read_b2b(call, inputs, tap_order), grad_y, grad_final_state,
             gradients, tap_order);
  });
}

#include "ops/softmax/softmax.h"

#include "c_api/call.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Softmax read_softmax(Call& call, double scale, const ng_softmax_options* options) {
  const auto given = call.read_optional("options", options);
  call.require_unused(given.reserved);
  return {static_cast<float>(scale),
          static_cast<ops::Causality>(
              call.choice("options.causality", given.causality, "NG_CAUSALITY_", NG_CAUSALITY_BOTTOM_RIGHT)),
          call.optional_input("options.mask", given.mask),
          call.optional_input("options.offsets", given.offsets)};
}

}  // namespace

ng_status ng_softmax(const DLTensor* x, double scale, const ng_softmax_options* options, const DLTensor* y,
                     const DLTensor* offset_shares, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const ops::Softmax problem = read_softmax(call, scale, options);
    const Tensor output = call.output("y", y);
    ops::softmax(call.program(), call.op(), problem, input, output,
                 call.optional_output("offset_shares", offset_shares));
  });
}

ng_status ng_softmax_backward(const DLTensor* grad_y, const DLTensor* y, const DLTensor* offset_shares,
                              double scale, const ng_softmax_options* options, const DLTensor* grad_x,
                              const DLTensor* grad_offsets, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_y", grad_y);
    const Tensor probabilities = call.input("y", y);
    const Tensor shares = call.optional_input("offset_shares", offset_shares);
    const ops::Softmax problem = read_softmax(call, scale, options);
    const Tensor output = call.output("grad_x", grad_x);
    ops::softmax_backward(call.program(), call.op(), problem, probabilities, shares, gradient, output,
                          call.optional_output("grad_offsets", grad_offsets));
  });
}

#include "ops/dropout/dropout.h"

#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Dropout read_dropout(Call& call, const ng_dropout_options* options) {
  const auto given = call.read_optional("options", options);
  return {
      static_cast<float>(given.probability), call.optional_input("options.random_state", given.random_state),
      static_cast<float>(given.path_probability), call.flag("options.sequence_first", given.sequence_first),
      call.optional_input("options.cu_seqlens", given.cu_seqlens)};
}

}  // namespace

ng_status ng_bias_dropout_add(const DLTensor* x, const DLTensor* bias, const DLTensor* residual,
                              const ng_dropout_options* options, const ng_output* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const Tensor offsets = call.optional_input("bias", bias);
    const Tensor addend = call.optional_input("residual", residual);
    const ops::Producer values =
        ops::bias_dropout_add(call.program(), call.op(), input, offsets, read_dropout(call, options), addend);
    write_output(call, values, input.shape, "y", y);
  });
}

ng_status ng_bias_dropout_add_backward(const DLTensor* grad_y, const ng_dropout_options* options,
                                       const ng_output* grad_x, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_y", grad_y);
    Check(call.op(), "grad_y", gradient).wide().min_rank(1);
    const ops::Producer values =
        ops::bias_dropout_add(call.program(), call.op(), gradient, {}, read_dropout(call, options), {});
    write_output(call, values, gradient.shape, "grad_x", grad_x);
  });
}

#include "c_api/rope.h"

#include "c_api/output.h"

using namespace ng;
using namespace ng::c_api;

ops::Rope ng::c_api::read_rope(Call& call, const DLTensor* angles, const std::string& name,
                               const ng_rope_options* options) {
  const auto given = call.read_optional(name, options);
  require(given.kv_heads != 0 || given.key_angles == nullptr,
          "{}: {}.key_angles is set, but kv_heads is 0, so x holds no keys. Pass NULL, or set kv_heads.",
          call.op(), name);
  const Tensor query_angles = call.optional_input("angles", angles);
  const Tensor key_angles = call.optional_input(name + ".key_angles", given.key_angles);
  return {.query_angles = query_angles,
          .key_angles = key_angles || given.kv_heads == 0 ? key_angles : query_angles,
          .interleaved = call.flag(name + ".interleaved", given.interleaved),
          .sequence_first = call.flag(name + ".sequence_first", given.sequence_first),
          .kv_heads = given.kv_heads,
          .grouped = call.flag(name + ".grouped", given.grouped),
          .positions = {call.optional_input(name + ".start_positions", given.start_positions),
                        call.optional_input(name + ".cu_seqlens", given.cu_seqlens),
                        call.optional_input(name + ".cu_lengths", given.cu_lengths),
                        given.cp_size == 0 ? 1 : given.cp_size, given.cp_rank}};
}

namespace {

// Without angles, there must be heads to move.
ops::Rope read_rotation(Call& call, const DLTensor* angles, const ng_rope_options* options) {
  ops::Rope rope = read_rope(call, angles, "options", options);
  if (!rope.grouped) call.require_pointer("angles", angles);
  return rope;
}

}  // namespace

ng_status ng_rope(const DLTensor* x, const DLTensor* angles, const ng_rope_options* options,
                  const ng_output* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("x", x);
    const ops::Rope rope = read_rotation(call, angles, options);
    write_output(call, ops::rotate(call.program(), call.op(), rope, input), input.shape, "y", y);
  });
}

ng_status ng_rope_backward(const DLTensor* grad_y, const DLTensor* angles, const ng_rope_options* options,
                           const ng_output* grad_x, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_y", grad_y);
    const ops::Rope rope = read_rotation(call, angles, options);
    const ops::Producer values = ops::rotate_backward(call.program(), call.op(), rope, gradient);
    write_output(call, values, gradient.shape, "grad_x", grad_x);
  });
}

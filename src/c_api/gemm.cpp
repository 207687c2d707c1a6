#include "ops/gemm/gemm.h"

#include "c_api/output.h"
#include "runtime/dlpack.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_gemm(const ng_operand* a, const ng_operand* b, const ng_gemm_options* options,
                  const DLTensor* out, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const ops::Operand left = read_operand(call, "a", a);
    const ops::Operand right = read_operand(call, "b", b);
    const Tensor result = call.output("out", out);
    const auto given = call.read_optional("options", options);
    const bool in_place = given.addend != nullptr && address_of(*given.addend) == address_of(*out) &&
                          matches(result, call.program().target(), *given.addend);
    ops::gemm(call.program(), call.op(), left, right, result,
              {.bias = call.optional_input("options.bias", given.bias),
               .addend = in_place ? result : call.optional_input("options.addend", given.addend),
               .fast_accumulation = call.flag("options.fast_accumulation", given.fast_accumulation),
               .tf32 = call.flag("options.tf32", given.tf32)});
  });
}

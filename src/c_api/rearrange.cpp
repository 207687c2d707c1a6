#include "ops/copy/rearrange.h"

#include "c_api/call.h"

using namespace ng;
using namespace ng::c_api;

ng_status ng_rearrange(const DLTensor* x, int32_t bhl_to_lbh, const DLTensor* y, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor source = call.input("x", x);
    ops::rearrange(call.program(), call.op(), source, call.flag("bhl_to_lbh", bhl_to_lbh),
                   call.output("y", y));
  });
}

#include "layers/rearrange_pass.h"

#include "ops/copy/rearrange.h"

namespace ng::layers {
namespace {

Tensor rearrange(Pass& pass, const Tensor& x, bool bhl_to_lbh) {
  Tensor y = pass.program.temporary(x.dtype, ops::rearranged(pass.op, x, bhl_to_lbh).shape);
  ops::rearrange(pass.program, pass.op, x, bhl_to_lbh, y);
  return y;
}

}  // namespace

void plan_rearrange(Pass& pass, const Tensor& x, bool bhl_to_lbh) {
  pass.add_result(rearrange(pass, x, bhl_to_lbh));
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    later.add_gradient(x, rearrange(later, given.gradients.at(0), !bhl_to_lbh));
  };
}

}  // namespace ng::layers

#include "layers/rope_passes.h"

#include "core/checks.h"
#include "layers/projected_heads.h"
#include "ops/copy/copy.h"
#include "ops/qk_norm/l2_norm.h"
#include "ops/qk_norm/qk_norm.h"
#include "ops/quantize/quantize.h"

namespace ng::layers {
namespace {

void keep_rope(Pass& pass, const ops::Rope& rope, const Tensor& x) {
  refuse_angle_gradients(pass, rope);
  if (!pass.wants_gradient(x)) return;
  for (const Tensor& tensor : rope.tensors()) pass.program.keep(tensor);
}

}  // namespace

void plan_rope(Pass& pass, const ops::Rope& rope, const Tensor& x) {
  keep_rope(pass, rope, x);
  pass.add_result(ops::materialize(pass.program, ops::rotate(pass.program, pass.op, rope, x)).view(x.shape));
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    later.add_gradient(x, ops::materialize(later.program, ops::rotate_backward(later.program, later.op, rope,
                                                                               given.gradients.at(0))));
  };
}

void plan_qkv_rope(Pass& pass, ops::Rope rope, const Tensor& qkv, const Dims& split) {
  Program& program = pass.program;
  Check(pass.op, "qkv", qkv).present().wide().rank(rope.positions.offsets ? 3 : 4);
  require(split.size() == 3 && split[1] > 0 && split[2] == split[1] && split[0] > 0 &&
              split[0] % split[1] == 0 && split[0] + 2 * split[1] == qkv.cols(),
          "{}: qkv_split_arg_list is {}, and qkv has shape {}. Pass [queries in a group * head size, head "
          "size, head size], which add up to its last dimension.",
          pass.op, split, qkv.shape);
  require(qkv.size(-2) > 0, "{}: qkv has shape {}. Pass at least one group of heads.", pass.op, qkv.shape);
  rope.kv_heads = qkv.size(-2);
  rope.grouped = true;
  keep_rope(pass, rope, qkv);

  const auto shape_of = [&](int64_t channels) {
    Dims shape = qkv.shape.with_last(split[1]);
    shape.end()[-2] *= channels / split[1];
    return shape;
  };
  const Dims packed = shape_of(qkv.cols());
  const ops::SortedHeads y{program.temporary(qkv.dtype, shape_of(split[0])),
                           program.temporary(qkv.dtype, shape_of(split[1])),
                           program.temporary(qkv.dtype, shape_of(split[2]))};
  ops::normalize_heads(program, pass.op, {}, rope,
                       (qkv.try_view(packed) ? qkv : ops::dense(program, qkv)).view(packed), y);
  for (const Tensor& result : {y.query, y.key, y.value}) pass.add_result(result);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    const std::vector<Tensor>& grads = given.gradients;
    ops::normalize_heads_backward(later.program, later.op, {}, rope, {},
                                  {grads.at(0), grads.at(1), grads.at(2)},
                                  later.new_gradient(qkv).view(packed), {});
  };
}

void plan_l2_norm(Pass& pass, float epsilon, const Tensor& x) {
  const Tensor y = pass.program.temporary(x.dtype, x.shape);
  ops::l2_normalize(pass.program, pass.op, epsilon, x, y);
  pass.add_result(y);
  if (pass.wants_gradient(x)) pass.program.keep(x);
  pass.follower = [=](Pass& later, const BackwardArguments& given) {
    ops::l2_normalize_backward(later.program, later.op, epsilon, x, given.gradients.at(0),
                               later.new_gradient(x));
  };
}

}  // namespace ng::layers

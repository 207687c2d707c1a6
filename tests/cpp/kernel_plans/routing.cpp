#include "ops/permute/permute.h"
#include "ops/permute/route_map.h"
#include "ops/router/balance_loss.h"
#include "ops/router/router.h"
#include "plans.h"

namespace ng {
namespace {

using enum DType;

constexpr const char* kOp = "compile_kernels";
constexpr int64_t kTokens = 4;
constexpr int64_t kExperts = 8;

void plan_routing(Program& program) {
  const auto make = [&](DType dtype, const Dims& shape) { return program.temporary(dtype, shape); };
  const Tensor logits = make(kBFloat16, {kTokens, kExperts});
  const Tensor mask = make(kUInt8, logits.shape);
  const Tensor counts = make(kInt32, {kExperts});
  const Tensor loss = make(kFloat32, {});
  ops::route(program, kOp, {}, logits, logits, mask);
  ops::route_backward(program, kOp, {}, logits, mask, logits, logits);
  ops::balance_loss(program, kOp, {counts, kTokens, kExperts, 1, 1}, logits, loss);
  ops::balance_loss_backward(program, kOp, {counts, kTokens, kExperts, 1, 1}, loss, logits);

  const Tensor map = make(kInt32, {kTokens, 2 * kExperts + 1});
  ops::map_from_mask(program, kOp, mask, kTokens, map, counts);
  ops::map_from_ids(program, kOp, make(kInt32, {kTokens, 1}), kExperts, kTokens, make(kInt32, {kTokens}));
  ops::map_from_chunks(program, kOp, counts, counts, make(kInt32, {kTokens}));

  const Tensor x = make(kBFloat16, {kTokens, 64});
  ops::permute(program, kOp, map, x, {}, x, {});
  ops::unpermute(program, kOp, map, x, logits, x);
  ops::unpermute_backward(program, kOp, map, x, logits, x, x, logits);
}

const KernelPlans kPlans("routing", plan_routing);

}  // namespace
}  // namespace ng

#include "ops/router/router.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/checks.h"
#include "ops/copy/copy.h"
#include "ops/router/router_backends.h"

namespace ng::ops {
namespace {

constexpr const char* kFile = "ops/router/router.cu";
constexpr int64_t kTokensInBlock = kRouterThreads / kWarpSize;
constexpr int64_t kMostSharedBytes = 48 << 10;
constexpr uint64_t kMostSlots = 16;
constexpr int64_t kMostLogits = 1 << 29;

// The parameters that forward and backward share.
Arguments<RouterParams> arguments(Program& program, std::string_view op, const Router& router,
                                  const Tensor& logits, const Tensor& mask) {
  Check(op, "logits", logits).present().wide().min_rank(1);
  require(logits.cols() >= 1 && logits.cols() <= kMostLogits,
          "{}: logits has shape {}. Pass from 1 to {} experts in its last dimension.", op, logits.shape,
          kMostLogits);
  require(router.topk >= 1 && router.topk <= logits.cols(),
          "{}: topk is {}, and there are {} experts. Pass from 1 to {}.", op, router.topk, logits.cols(),
          logits.cols());
  require(std::isfinite(router.scale), "{}: scaling_factor is {}. Pass a finite number.", op, router.scale);
  Check(op, "routing_map", mask).dtype(DType::kUInt8).shape({logits.rows(), logits.cols()});
  const bool sigmoid = router.function == ScoreFunction::kSigmoid;
  const bool sums_all = router.weighting != Weighting::kChosenAmongChosen;
  Arguments<RouterParams> args;
  *args = {.tokens = logits.rows(),
           .experts = static_cast<int>(logits.cols()),
           .topk = static_cast<int>(router.topk),
           .sigmoid = sigmoid,
           .sums_all = sums_all,
           .weights_all = router.weighting == Weighting::kAllAmongAll,
           .normalizes = !sigmoid || sums_all || router.topk > 1,
           .scale = router.scale};
  args.bind(args->logits, as_matrix(program, logits));
  return args;
}

void add_groups(std::string_view op, const Router& router, int64_t team, RouterParams& p) {
  require(router.group_topk != 0 || router.groups <= 1,
          "{}: num_groups is {}, but group_topk is not set. Pass both or neither.", op, router.groups);
  if (router.group_topk == 0) return;
  require(router.groups >= 1 && p.experts % router.groups == 0,
          "{}: num_groups is {}, and group_topk is set. Pass a number that divides the {} experts.", op,
          router.groups, p.experts);
  const int64_t size = p.experts / router.groups;
  const int64_t least = ceil_div(router.topk, size);
  const int64_t most = std::min(router.groups, router.topk);
  require(router.group_topk >= least && router.group_topk <= most,
          "{}: group_topk is {}, with topk {} and {} groups of {} experts. Pass from {} to {}.", op,
          router.group_topk, router.topk, router.groups, size, least, most);
  if (router.group_topk == router.groups) return;
  p.groups = static_cast<int>(router.groups);
  p.group_topk = static_cast<int>(router.group_topk);
  p.by_group_size = Divisor::of(size);
  p.best_of_group = static_cast<int>(router.topk / router.group_topk);
  p.group_shift = static_cast<int>(std::bit_width<uint64_t>(std::max<int64_t>(team / router.groups, 1))) - 1;
}

// TokenRouter's kSlots.
uint64_t slots_for(const Tensor& logits) {
  const uint64_t slots = std::bit_ceil<uint64_t>(ceil_div(logits.cols(), kWarpSize));
  return slots <= kMostSlots ? slots : 0;
}

void launch_route(Program& program, Arguments<RouterParams> args, const Tensor& logits) {
  const int64_t keys = args->experts + args->groups;
  const int64_t bytes = kTokensInBlock * keys * int64_t{sizeof(uint32_t)};
  const bool shared = bytes <= std::min(kMostSharedBytes, program.target().shared_memory);
  if (!shared) args.bind(args->keys, program.temporary(DType::kInt32, {args->tokens, keys}));
  program.launch({kFile, format("ng::route<{}, {}, {}>", kernel_type(logits), slots_for(logits), shared),
                  ceil_div(args->tokens, kTokensInBlock), kRouterThreads, shared ? bytes : 0},
                 {args});
}

}  // namespace

void route(Program& program, std::string_view op, const Router& router, const Tensor& logits,
           const Tensor& probs, const Tensor& mask) {
  Arguments<RouterParams> args = arguments(program, op, router, logits, mask);
  add_groups(op, router, program.target().cuda ? kWarpSize : 1, *args);
  require(
      !router.bias || args->sigmoid,
      "{}: expert_bias is given, but the score function is the softmax. Use the sigmoid, or pass no bias.",
      op);
  Check(op, "expert_bias", router.bias).wide().shape({logits.cols()});
  Check(op, "probs", probs).present().like(logits).writable();
  Check(op, "routing_map", mask).present().writable();
  args.bind(args->bias, dense(program, router.bias, DType::kFloat32));
  write_matrix(program, probs, [&](const Tensor& probs_matrix) {
    write_matrix(program, mask, [&](const Tensor& mask_matrix) {
      args.bind(args->probs, probs_matrix);
      args.bind(args->mask, mask_matrix);
      if (!program.target().cuda) return program.call(args, route_cpu);
      launch_route(program, args, logits);
    });
  });
}

void route_backward(Program& program, std::string_view op, const Router& router, const Tensor& logits,
                    const Tensor& mask, const Tensor& grad_probs, const Tensor& grad_logits) {
  Arguments<RouterParams> args = arguments(program, op, router, logits, mask);
  Check(op, "grad_probs", grad_probs).present().like(logits);
  Check(op, "grad_logits", grad_logits).present().like(logits).writable();
  if (!args->weights_all) {
    Check(op, "routing_map", mask).present();
    args.bind(args->mask, as_matrix(program, mask));
  }
  args.bind(args->probs, as_matrix(program, grad_probs));
  write_matrix(program, grad_logits, [&](const Tensor& matrix) {
    args.bind(args->grad_logits, matrix);
    if (!program.target().cuda) return program.call(args, route_backward_cpu);
    program.launch({kFile, format("ng::route_backward<{}, {}>", kernel_type(logits), slots_for(logits)),
                    ceil_div(args->tokens, kTokensInBlock), kRouterThreads},
                   {args});
  });
}

}  // namespace ng::ops

#include "ops/router/router.h"

#include "c_api/call.h"
#include "ops/router/balance_loss.h"

using namespace ng;
using namespace ng::c_api;

namespace {

ops::Router read_router(Call& call, int64_t topk, double scaling_factor, const ng_router_options* options) {
  const auto given = call.read_optional("options", options);
  return {topk,
          static_cast<ops::ScoreFunction>(
              call.choice("options.score_function", given.score_function, "NG_SCORE_", NG_SCORE_SIGMOID)),
          static_cast<ops::Weighting>(
              call.choice("options.weighting", given.weighting, "NG_WEIGHT_", NG_WEIGHT_ALL_AMONG_ALL)),
          static_cast<float>(scaling_factor),
          given.num_groups,
          given.group_topk,
          call.optional_input("options.expert_bias", given.expert_bias)};
}

}  // namespace

ng_status ng_route(const DLTensor* logits, int64_t topk, double scaling_factor,
                   const ng_router_options* options, const DLTensor* probs, const DLTensor* routing_map,
                   ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("logits", logits);
    const ops::Router router = read_router(call, topk, scaling_factor, options);
    const Tensor output = call.output("probs", probs);
    ops::route(call.program(), call.op(), router, input, output, call.output("routing_map", routing_map));
  });
}

ng_status ng_route_backward(const DLTensor* grad_probs, const DLTensor* logits, const DLTensor* routing_map,
                            int64_t topk, double scaling_factor, const ng_router_options* options,
                            const DLTensor* grad_logits, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_probs", grad_probs);
    const Tensor input = call.input("logits", logits);
    const Tensor mask = call.optional_input("routing_map", routing_map);
    const ops::Router router = read_router(call, topk, scaling_factor, options);
    ops::route_backward(call.program(), call.op(), router, input, mask, gradient,
                        call.output("grad_logits", grad_logits));
  });
}

ng_status ng_balance_loss(const DLTensor* probs, const DLTensor* tokens_per_expert, int64_t total_num_tokens,
                          int64_t num_experts, int64_t topk, double coeff, const DLTensor* loss,
                          ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor input = call.input("probs", probs);
    const Tensor counts = call.input("tokens_per_expert", tokens_per_expert);
    ops::balance_loss(call.program(), call.op(), {counts, total_num_tokens, num_experts, topk, coeff}, input,
                      call.output("loss", loss));
  });
}

ng_status ng_balance_loss_backward(const DLTensor* grad_loss, const DLTensor* tokens_per_expert,
                                   int64_t total_num_tokens, int64_t num_experts, int64_t topk, double coeff,
                                   const DLTensor* grad_probs, ng_stream stream) {
  return run(__func__, stream, [&](Call& call) {
    const Tensor gradient = call.input("grad_loss", grad_loss);
    const Tensor counts = call.input("tokens_per_expert", tokens_per_expert);
    ops::balance_loss_backward(call.program(), call.op(),
                               {counts, total_num_tokens, num_experts, topk, coeff}, gradient,
                               call.output("grad_probs", grad_probs));
  });
}

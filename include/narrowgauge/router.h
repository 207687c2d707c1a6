// Chooses each token's experts, and gives the loss that balances them.
#ifndef NARROWGAUGE_ROUTER_H_
#define NARROWGAUGE_ROUTER_H_

#include "narrowgauge/core.h"

// NOLINTBEGIN(modernize-*, performance-enum-size): this is C.
#ifdef __cplusplus
extern "C" {
#endif

enum { NG_SCORE_SOFTMAX = 0, NG_SCORE_SIGMOID = 1 };

// Which experts get a probability, and which scores it is divided by the sum of.
enum {
  NG_WEIGHT_CHOSEN_AMONG_CHOSEN = 0,  // A single sigmoid is left as it is.
  NG_WEIGHT_CHOSEN_AMONG_ALL = 1,
  NG_WEIGHT_ALL_AMONG_ALL = 2  // For the balancing loss.
};

typedef struct ng_router_options {
  size_t struct_size;
  int32_t score_function;  // NG_SCORE_*.
  int32_t weighting;       // NG_WEIGHT_*.
  // Unless group_topk is zero, the experts form `num_groups` equal runs. A token chooses from the
  // `group_topk` whose best topk / group_topk scores add up highest. A softmax among the chosen adds logits.
  int64_t num_groups;
  int64_t group_topk;
  const DLTensor* expert_bias;  // Optional, wide [experts]: added to sigmoids for the choice alone.
} ng_router_options;

// Chooses `topk` experts for each token. Equal candidates go to the lowest index, on every device.
//
// `logits` is wide [..., experts], and `probs` has its shape and dtype: scores over their sum, times
// `scaling_factor`, and zero for other experts. `routing_map` is bool or uint8 [tokens, experts]. `options`
// is optional.
ng_status ng_route(const DLTensor* logits, int64_t topk, double scaling_factor,
                   const ng_router_options* options, const DLTensor* probs, const DLTensor* routing_map,
                   ng_stream stream);

// Takes forward's arguments. NG_WEIGHT_ALL_AMONG_ALL needs no `routing_map`.
ng_status ng_route_backward(const DLTensor* grad_probs, const DLTensor* logits, const DLTensor* routing_map,
                            int64_t topk, double scaling_factor, const ng_router_options* options,
                            const DLTensor* grad_logits, ng_stream stream);

// loss = coeff * num_experts / (topk * total_num_tokens^2) * sum(probs * tokens_per_expert).
//
// `probs` is wide [..., columns], and `loss` has one wide element. `tokens_per_expert` is wide, float64,
// int32 or int64, with an element for each column.
ng_status ng_balance_loss(const DLTensor* probs, const DLTensor* tokens_per_expert, int64_t total_num_tokens,
                          int64_t num_experts, int64_t topk, double coeff, const DLTensor* loss,
                          ng_stream stream);

ng_status ng_balance_loss_backward(const DLTensor* grad_loss, const DLTensor* tokens_per_expert,
                                   int64_t total_num_tokens, int64_t num_experts, int64_t topk, double coeff,
                                   const DLTensor* grad_probs, ng_stream stream);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, performance-enum-size)

#endif  // NARROWGAUGE_ROUTER_H_

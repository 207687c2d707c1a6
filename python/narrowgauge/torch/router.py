"""Chooses each token's experts, and gives the loss that balances them."""

from typing import Any

import torch

from narrowgauge import _arguments
from narrowgauge._specs.routing import BalanceLossPass, RoutePass
from narrowgauge.torch._call import Call

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]


def fused_topk_with_score_function(
    logits: torch.Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Probabilities like `logits`, zero but for each token's `topk` experts, and a boolean [tokens, experts] of those.

    "softmax" is over the chosen logits, or over all with `use_pre_softmax`. "sigmoid" always comes before the choice,
    which `expert_bias` shifts, and is divided by the sum of the chosen unless `topk` is 1. With `group_topk`, a token
    chooses from that many of `num_groups` equal runs of experts. Equal candidates go to the lowest index.
    """
    op = "fused_topk_with_score_function"
    _check_score_function(op, score_function)
    _arguments.choose(op, "use_pre_softmax", use_pre_softmax, (False, True))
    call = Call(op, "logits", logits)
    probs, mask = call.results(
        RoutePass(
            0,
            _arguments.count(op, "topk", topk, 1),
            score_function,
            "chosen_among_all" if use_pre_softmax and score_function == "softmax" else "chosen_among_chosen",
            1.0 if scaling_factor is None else _arguments.number(op, "scaling_factor", scaling_factor),
            _optional_count(op, "num_groups", num_groups),
            _optional_count(op, "group_topk", group_topk),
            call.add_optional("expert_bias", _constant(expert_bias)),
        )
    )
    return probs, mask.view(torch.bool)


def fused_compute_score_for_moe_aux_loss(
    logits: torch.Tensor, topk: int, score_function: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """A boolean map of each token's `topk` experts, and every expert's score over their sum: both [tokens, experts]."""
    op = "fused_compute_score_for_moe_aux_loss"
    _check_score_function(op, score_function)
    spec = RoutePass(0, _arguments.count(op, "topk", topk, 1), score_function, "all_among_all")
    scores, mask = Call(op, "logits", logits).results(spec)
    return mask.view(torch.bool), scores if scores.dim() == 2 else scores.view(mask.shape)


def fused_moe_aux_loss(
    probs: torch.Tensor,
    tokens_per_expert: torch.Tensor,
    total_num_tokens: int,
    num_experts: int,
    topk: int,
    coeff: float,
) -> torch.Tensor:
    """`coeff * num_experts / (topk * total_num_tokens**2) * sum(probs * tokens_per_expert)`, in the dtype of `probs`.

    The counts, one for each column, have no gradient.
    """
    op = "fused_moe_aux_loss"
    call = Call(op, "probs", probs)
    return call(
        BalanceLossPass(
            0,
            call.add("tokens_per_expert", _constant(tokens_per_expert)),
            _arguments.count(op, "total_num_tokens", total_num_tokens),
            _arguments.count(op, "num_experts", num_experts, 1),
            _arguments.count(op, "topk", topk, 1),
            _arguments.number(op, "coeff", coeff),
        )
    )


def _check_score_function(op: str, name: str) -> None:
    _arguments.choose(op, "score_function", name, ("softmax", "sigmoid"), ("sqrtsoftplus",))


def _optional_count(op: str, name: str, value: int | None) -> int:
    """Transformer Engine takes -1 for None."""
    return 0 if value is None else max(_arguments.count(op, name, value, -1), 0)


def _constant(tensor: Any) -> Any:
    return tensor.detach() if isinstance(tensor, torch.Tensor) and tensor.requires_grad else tensor

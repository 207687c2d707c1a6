"""GroupedLinear, against PyTorch's grouped product in BF16."""

from collections.abc import Callable
from functools import partial

import torch

import narrowgauge.torch as ng
from narrowgauge.cli.bench.harness import FP8_DISTANCE, Workload, check_agreement, random_leaf, training_step
from narrowgauge.recipe import DelayedScaling, Float8BlockScaling, Recipe


def experts(counts: list[int], in_features: int, out_features: int, recipe: Recipe, device: torch.device) -> Workload:
    """Both sides find the counts on the device, where a router leaves them."""
    ours = ng.GroupedLinear(
        len(counts), in_features, out_features, bias=False, params_dtype=torch.bfloat16, device=device
    )
    weights: list[torch.Tensor] = list(ours.parameters())
    stacked = torch.stack(weights).detach().requires_grad_()
    m_splits = torch.tensor(counts, device=device)
    ends = m_splits.cumsum(0, dtype=torch.int32)
    x = random_leaf(device, sum(counts), in_features)

    def forward() -> torch.Tensor:
        with ng.autocast(recipe=recipe):
            out: torch.Tensor = ours(x, m_splits)
        return out

    gradient = random_leaf(device, len(x), out_features).detach()
    steps = (
        training_step(forward, [x, *weights], gradient),
        training_step(lambda: torch._grouped_mm(x, stacked.mT, ends), [x, stacked], gradient),
    )
    leaves = {"x": (x, x), "the weights": (_Stacked(weights), stacked)}
    check_agreement(*steps, leaves, FP8_DISTANCE)
    return Workload(*steps)


class _Stacked:
    """Separate weights, as one leaf for the check."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self._weights = weights

    @property
    def grad(self) -> torch.Tensor:
        return torch.stack([torch.as_tensor(weight.grad) for weight in self._weights])


_few = partial(experts, [3072, 5120] * 4, 7168, 4096)

ROWS: dict[str, Callable[[torch.device], Workload]] = {
    "experts-few-delayed": partial(_few, DelayedScaling()),
    "experts-few-block": partial(_few, Float8BlockScaling()),
    "experts-many-delayed": partial(experts, [512, 1536] * 32, 2048, 1536, DelayedScaling()),
}

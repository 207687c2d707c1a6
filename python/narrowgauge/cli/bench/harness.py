"""What the benchmark's rows are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from narrowgauge.cli.bench.timing import Step
from narrowgauge.cli.errors import UserError

Forward = Callable[[], torch.Tensor]

# Relative L2 distance from the BF16 baseline. An E5M2 operand alone is 5% from its values, and a layer's input
# gradient passes through four of them; a wrong result is 100% away or more.
BF16_DISTANCE = 0.02
FP8_DISTANCE = 0.2
# From an FP32 baseline.
FP32_DISTANCE = 1e-5


@dataclass(frozen=True)
class Workload:
    ours: Step
    baseline: Step
    units: int = 1  # Layers, or repeats, in one step.


def random_leaf(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)


def training_step(forward: Forward, leaves: Sequence[torch.Tensor], gradient: torch.Tensor) -> Forward:
    def step() -> torch.Tensor:
        for leaf in leaves:
            leaf.grad = None
        out = forward()
        out.backward(gradient)
        return out

    return step


def check_agreement(ours: Forward, baseline: Forward, leaves: dict[str, tuple[Any, Any]], limit: float) -> None:
    """Compares the outputs, and the gradients of each pair of `leaves`: ours and the baseline's."""

    def results(step: Forward, side: int) -> list[torch.Tensor]:
        step()  # Delayed scaling's first step has no scales yet.
        return [step().detach().float(), *(torch.as_tensor(pair[side].grad).float() for pair in leaves.values())]

    names = ["the output", *(f"the gradient of {name}" for name in leaves)]
    for name, actual, expected in zip(names, results(ours, 0), results(baseline, 1), strict=True):
        distance = ((actual - expected).norm() / expected.norm()).item()
        if not distance <= limit:
            raise UserError(
                f"{name} is {100 * distance:.3g}% from the baseline's, and the limit is {100 * limit:g}%. "
                "This is a bug."
            )

"""A weight's `main_grad`, to which fused accumulation adds its gradient."""

import functools
from typing import Any

import torch

# Megatron gives a weight this attribute, and has its hooks wait for a gradient that they do not read.
ADDED_TO_MAIN_GRAD = "grad_added_to_main_grad"


def main_grad_of(weight: Any) -> torch.Tensor | None:
    return weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)


def fuse_into_grad(weight: Any) -> None:
    """Makes a weight's `.grad` its `main_grad`, unless it has one."""
    if not (hasattr(weight, "main_grad") or hasattr(weight, "get_main_grad")):
        weight.get_main_grad = functools.partial(_own_grad, weight)


def _own_grad(weight: torch.Tensor) -> torch.Tensor | None:
    if weight.grad is None and weight.requires_grad:
        weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
    return weight.grad

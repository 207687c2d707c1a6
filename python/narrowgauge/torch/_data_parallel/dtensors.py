"""Layers that `parallelize_module` has split. They take and return DTensors, and leave moving them to PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def _checked_input(op: str, x: Any) -> DTensor:
    if not isinstance(x, DTensor):
        raise TypeError(
            f"{op}: its weight is a DTensor, but the input is of type {type(x).__name__}. Call the module itself and "
            "not its forward, so that its parallel style makes the input one."
        )
    return x


def linear(op: str, split: str | None, x: Any, product: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`product` is this rank's. A row's output and a column's input gradient are left as terms of a sum."""
    mesh = _checked_input(op, x).device_mesh
    wanted = Shard(x.ndim - 1) if split == "row" else Replicate()
    if x.placements != (wanted,):
        x = x.redistribute(placements=(wanted,))
    y = product(x.to_local(grad_placements=(Partial() if split == "column" else wanted,)))
    placement = Shard(y.ndim - 1) if split == "column" else Partial() if split == "row" else Replicate()
    return DTensor.from_local(y, mesh, (placement,), run_check=False)


def norm(op: str, axes: int, x: Any, weight: Any, bias: Any, normalize: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Over the last `axes`, which it makes whole. Each rank's tokens give terms of the parameters' gradients."""
    mesh = _checked_input(op, x).device_mesh
    if not isinstance(weight, DTensor) or not all(placement.is_replicate() for placement in weight.placements):
        raise ValueError(
            f"{op}: the input is a DTensor, but the weight is not a replicated one. Apply SequenceParallel to the norm."
        )
    stays = [placement.is_shard() and placement.dim % x.ndim < x.ndim - axes for placement in x.placements]
    wanted = tuple(placement if kept else Replicate() for placement, kept in zip(x.placements, stays, strict=True))
    if x.placements != wanted:
        x = x.redistribute(placements=wanted)
    terms = tuple(Partial() if kept else Replicate() for kept in stays)
    gamma, beta = weight.to_local(grad_placements=terms), None if bias is None else bias.to_local(grad_placements=terms)
    y = normalize(x.to_local(), gamma, beta)
    strides = [x.shape[axis + 1 :].numel() for axis in range(x.ndim)]
    return DTensor.from_local(y, mesh, wanted, run_check=False, shape=x.shape, stride=tuple(strides))

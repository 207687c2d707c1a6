"""For passes that read a quantized tensor's codes from elsewhere, and need only a place for its gradient."""

from typing import Any

import torch


class StandIn(torch.autograd.Function):
    """A plain tensor with one element of memory, which takes a quantized one's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, [0] * tensor.dim(), dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient

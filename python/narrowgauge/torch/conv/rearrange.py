"""Moves a signal between the order of the convolutions and that of the linear layers."""

import torch

from narrowgauge import _arguments
from narrowgauge._specs.rearrange import RearrangePass
from narrowgauge.torch._call import Call

__all__ = ["rearrange"]


def rearrange(x: torch.Tensor, bhl_to_lbh: bool) -> torch.Tensor:
    """A contiguous copy of `x`: from [batch, channels, length] to [length, batch, channels], or else the reverse."""
    op = "rearrange"
    _arguments.choose(op, "bhl_to_lbh", bhl_to_lbh, (True, False))
    return Call(op, "x", x)(RearrangePass(0, bool(bhl_to_lbh)))
